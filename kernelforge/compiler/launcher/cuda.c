/* CUDA targets: open the driver on first use, load kernels, and launch in the caller's context, on the caller's stream.

   Kernels are loaded as a CUDA library, so they belong to no context. A device may have several, such as green ones. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "driver.h"
#include "kf.h"

enum { MAX_DEVICES = 64 };

/* The driver's handles for one function on one device. Both are set once its attributes are. */
typedef struct {
  void *_Atomic anywhere;   /* a CUkernel, which the driver looks up in the context at each launch */
  void *_Atomic in_primary; /* the CUfunction that it would find in the primary context */
  _Atomic int resident;     /* of a cooperative function: the blocks that a multiprocessor holds at once */
} function_handles;

typedef struct kf_gpu {
  int device, multiprocessors, shared_limit;
  void *primary_context;
  function_handles functions[];
} kf_gpu;

/* Loading takes this lock. What it loads is published atomically and never freed, so a launch takes none. */
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static kf_gpu *_Atomic gpus[MAX_DEVICES];
static void **libraries; /* one for each image, which all devices share */

static struct {
  bool ready;
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(DECLARE)
} driver;

static bool succeeded(kf_call *call, const char *function, int status) {
  if (!status) return true;
  const char *name = NULL;
  driver.cuGetErrorName(status, &name);
  return kf_fail(call, "launch %s failed with %s (%d)", function, name ? name : "an unknown error", status);
}

#define DRIVER(function, ...) succeeded(call, #function, driver.function(__VA_ARGS__))

static bool open_driver(kf_call *call) {
  if (driver.ready) return true;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return kf_fail(call, "launch cannot open the CUDA driver: %s", dlerror());

  /* The version comes first, since an old driver may lack the other functions. */
  int (*get_version)(int *) = (int (*)(int *))dlsym(library, "cuDriverGetVersion");
  int version = 0;
  if (get_version) get_version(&version);
  if (version < kf_tables.cuda_version)
    return kf_fail(call, "cache its kernels were built with CUDA %d, and this driver supports up to CUDA %d.%d",
                   kf_tables.cuda_version / 1000, version / 1000, version % 1000 / 10);

#define FIND(name, ...)                                                \
  if (!(driver.name = (int (*)(__VA_ARGS__))dlsym(library, #name))) \
    return kf_fail(call, "launch the CUDA driver has no %s", #name);
  DRIVER_FUNCTIONS(FIND)
  return driver.ready = DRIVER(cuInit, 0);
}

static bool open_gpu(kf_call *call) {
  if (gpus[call->device]) return true;
  kf_gpu found;
  if (!open_driver(call) || !DRIVER(cuDeviceGet, &found.device, call->device) ||
      !DRIVER(cuDeviceGetAttribute, &found.multiprocessors, DEVICE_MULTIPROCESSOR_COUNT, found.device) ||
      !DRIVER(cuDeviceGetAttribute, &found.shared_limit, DEVICE_MAX_SHARED_BYTES_A_BLOCK, found.device) ||
      !DRIVER(cuDevicePrimaryCtxRetain, &found.primary_context, found.device))
    return false;
  if (!libraries) libraries = calloc(kf_tables.image_count, sizeof(void *));
  kf_gpu *gpu = libraries ? calloc(1, sizeof *gpu + kf_tables.function_count * sizeof *gpu->functions) : NULL;
  if (!gpu) return kf_fail(call, "launch the host is out of memory");
  *gpu = found;
  gpus[call->device] = gpu;
  return true;
}

static bool while_locked(kf_call *call, bool (*work)(kf_call *)) {
  pthread_mutex_lock(&loading);
  bool done = work(call);
  pthread_mutex_unlock(&loading);
  return done;
}

bool kf_open_device(kf_call *call) {
  if (call->device < 0 || call->device >= MAX_DEVICES)
    return kf_fail(call, "launch device %d is past the limit of %d devices", call->device, MAX_DEVICES);
  if (!gpus[call->device] && !while_locked(call, open_gpu)) return false;
  call->gpu = gpus[call->device];
  call->multiprocessors = call->gpu->multiprocessors;
  call->shared_limit = call->gpu->shared_limit;
  return true;
}

/* The place in the library's table of one of the functions of the call's kernel. */
static int place_of(const kf_call *call, int function) {
  return kf_tables.kernels[call->kernel].first_function + function;
}

/* Puts a function in the current context, which the driver would otherwise leave to the first launch there. */
static bool load_function(kf_call *call, const kf_function *function, function_handles *handles) {
  void *loaded = handles->anywhere, *in_context;
  int shared_bytes = (int)function->shared_bytes;
  if (!loaded) {
    void *library = libraries[function->image];
    if (!library &&
        !DRIVER(cuLibraryLoadData, &library, kf_tables.images[function->image], NULL, NULL, 0, NULL, NULL, 0))
      return false;
    libraries[function->image] = library;
    if (!DRIVER(cuLibraryGetKernel, &loaded, library, function->symbol)) return false;
    if (shared_bytes &&
        !DRIVER(cuKernelSetAttribute, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes, loaded, call->gpu->device))
      return false;
  }
  if (!DRIVER(cuKernelGetFunction, &in_context, loaded)) return false;
  if (function->cooperative_threads) {
    int resident, threads = (int)function->cooperative_threads;
    if (!DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, in_context, threads, shared_bytes)) return false;
    handles->resident = resident;
  }
  handles->anywhere = loaded;
  if (call->in_primary_context) handles->in_primary = in_context;
  return true;
}

static bool load_functions(kf_call *call) {
  for (int i = 0; i < kf_tables.kernels[call->kernel].function_count; i++) {
    int place = place_of(call, i);
    if (!load_function(call, &kf_tables.functions[place], &call->gpu->functions[place])) return false;
  }
  return true;
}

/* What to launch, or NULL before it is loaded. Any context but the primary one may be destroyed, so no function of
   those is kept. */
static void *handle_of(const kf_call *call, int function) {
  function_handles *handles = &call->gpu->functions[place_of(call, function)];
  return call->in_primary_context ? handles->in_primary : handles->anywhere;
}

/* A kernel's functions are loaded in order, and all before its first step. */
static bool load_kernel(kf_call *call) {
  int count = kf_tables.kernels[call->kernel].function_count;
  return !count || handle_of(call, count - 1) || while_locked(call, load_functions);
}

/* Runs `work` in the caller's context, since the default stream is another stream in each context. Only a thread that
   has none on the call's device gets the primary one, and only for the call. */
static bool on_device(kf_call *call, bool (*work)(kf_call *)) {
  void *current;
  int device;
  if (!DRIVER(cuCtxGetCurrent, &current)) return false;
  call->in_primary_context = current == call->gpu->primary_context;
  if (call->in_primary_context) return work(call);
  if (current && !DRIVER(cuCtxGetDevice, &device)) return false;
  if (current && device == call->gpu->device) return work(call);
  if (!DRIVER(cuCtxPushCurrent_v2, call->gpu->primary_context)) return false;
  call->in_primary_context = true;
  bool done = work(call);
  int status = driver.cuCtxPopCurrent_v2(&current);
  return done && succeeded(call, "cuCtxPopCurrent", status);
}

static bool load_all(kf_call *call) {
  for (call->kernel = 0; call->kernel < kf_tables.kernel_count; call->kernel++)
    if (kf_fits_device(call, &kf_tables.kernels[call->kernel]) && !while_locked(call, load_functions)) return false;
  return true;
}

static bool load_and_run(kf_call *call) {
  if (!load_kernel(call)) return false;
  call->stream = TVMFFIEnvGetStream(kDLCUDA, call->device);
  return kf_tables.kernels[call->kernel].run(call);
}

bool kf_preload(kf_call *call) { return on_device(call, load_all); }

bool kf_load(kf_call *call) { return on_device(call, load_kernel); }

bool kf_run(kf_call *call) { return on_device(call, load_and_run); }

bool kf_encode(kf_call *call, kf_tensor_map *map, const kf_tiling *t) {
  if (t->is_im2col)
    return DRIVER(cuTensorMapEncodeIm2col, map, t->type, t->rank, t->address, t->shape, t->byte_strides, t->corners,
                  t->corners + t->rank - 2, t->box[1], t->box[0], t->element_strides, t->interleave, t->swizzle,
                  t->l2_promotion, t->fill);
  return DRIVER(cuTensorMapEncodeTiled, map, t->type, t->rank, t->address, t->shape, t->byte_strides, t->box,
                t->element_strides, t->interleave, t->swizzle, t->l2_promotion, t->fill);
}

int64_t kf_resident_blocks(const kf_call *call, int function) {
  return (int64_t)call->gpu->functions[place_of(call, function)].resident * call->multiprocessors;
}

bool kf_memset(kf_call *call, void *address, int byte, int64_t count) {
  return !address || !count || DRIVER(cuMemsetD8Async, address, byte, count, call->stream);
}

bool kf_launch(kf_call *call, int function, const kf_geometry *geometry, void **arguments) {
  const kf_function *launched = &kf_tables.functions[place_of(call, function)];
  const unsigned *grid = geometry->grid, *block = geometry->block, *cluster = geometry->cluster;
  launch_attribute attributes[3];
  launch_config config = {
      .grid = {grid[0], grid[1], grid[2]},
      .block = {block[0], block[1], block[2]},
      .shared_bytes = launched->shared_bytes,
      .stream = call->stream,
      .attributes = attributes,
  };
  if (cluster[0] * cluster[1] * cluster[2] > 1)
    attributes[config.attribute_count++] =
        (launch_attribute){LAUNCH_CLUSTER_DIMENSION, {.cluster = {cluster[0], cluster[1], cluster[2]}}};
  if (launched->cooperative_threads)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_COOPERATIVE, {.is_on = 1}};
  if (call->pdl && launched->pdl)
    attributes[config.attribute_count++] = (launch_attribute){LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, {.is_on = 1}};
  return DRIVER(cuLaunchKernelEx, &config, handle_of(call, function), arguments, NULL);
}
