/* A stand-in for the CUDA driver that runs nothing and records each call as a line of JSON.
   It is compiled against NVIDIA's own header, so it also checks the launcher's statement of the ABI. */
#include <cuda.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int version = 13000;
int shared_limit = 232448;
char failing[64];      /* the function that fails */
int resident = 2;      /* the blocks that a multiprocessor holds */
int argument_count;    /* how many of a launch's arguments to record */
char journal[1 << 20];

static pthread_mutex_t noting = PTHREAD_MUTEX_INITIALIZER;
static __thread CUcontext contexts[8];
static __thread int depth;

static void note(const char *format, ...) {
  va_list values;
  va_start(values, format);
  size_t used = strlen(journal);
  vsnprintf(journal + used, sizeof journal - used, format, values);
  va_end(values);
}

#define BEGIN                                                       \
  if (!strcmp(failing, __func__)) return CUDA_ERROR_OUT_OF_MEMORY; \
  pthread_mutex_lock(&noting);                                     \
  note("{\"call\": \"%s\", \"context\": %ld", __func__, (long)contexts[depth])
#define END return note("}\n"), pthread_mutex_unlock(&noting), CUDA_SUCCESS
#define LIST(name, values, count)                                                  \
  note(", \"%s\": [", name);                                                       \
  for (int i = 0; i < (int)(count); i++) note("%s%lu", i ? ", " : "", (unsigned long)(values)[i]); \
  note("]")

void set_context(long context) { contexts[depth] = (CUcontext)context; }
/* A context's last two digits are its device. The primary ones are those from 100. */
long get_context(void) { return (long)contexts[depth]; }

CUresult cuDriverGetVersion(int *out) { return *out = version, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **out) { return *out = "CUDA_ERROR_OUT_OF_MEMORY", CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *out) { return *out = contexts[depth], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *out) { return *out = (long)contexts[depth] % 100, CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { BEGIN; END; }
CUresult cuDeviceGet(CUdevice *out, int index) { BEGIN; *out = index; END; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { BEGIN; *out = (CUcontext)(100L + device); END; }
CUresult cuCtxPushCurrent(CUcontext context) { BEGIN; contexts[++depth] = context; END; }
CUresult cuCtxPopCurrent(CUcontext *out) { BEGIN; *out = contexts[depth--]; END; }

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
  BEGIN;
  *out = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 50 + device : -1;
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) *out = shared_limit;
  END;
}

CUresult cuLibraryLoadData(CUlibrary *out, const void *image, CUjit_option *jit, void **jit_values, unsigned jit_count,
                           CUlibraryOption *options, void **values, unsigned count) {
  BEGIN;
  note(", \"is_elf\": %d, \"options\": %u", !memcmp(image, "\177ELF", 4), jit_count + count);
  *out = (CUlibrary)image;
  END;
}

CUresult cuLibraryGetKernel(CUkernel *out, CUlibrary library, const char *name) { BEGIN; *out = (CUkernel)name; END; }

/* A kernel is the address of its name. A function is that, with its context in the bits that no address uses. */
enum { CONTEXT_SHIFT = 48 };

CUresult cuKernelGetFunction(CUfunction *out, CUkernel kernel) {
  BEGIN;
  *out = (CUfunction)((long)kernel | (long)contexts[depth] << CONTEXT_SHIFT);
  END;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  if (value > shared_limit) return CUDA_ERROR_INVALID_VALUE;
  BEGIN;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) note(", \"shared\": %d", value);
  note(", \"device\": %d", device);
  END;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  BEGIN;
  note(", \"is_float16\": %d, \"address\": %lu", type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16, (unsigned long)address);
  note(", \"aligned\": %d", (unsigned long)map % 64 == 0);
  LIST("shape", shape, rank);
  LIST("strides", strides, rank - 1);
  LIST("box", box, rank);
  map->opaque[0] = 0x7E57;
  END;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction function, int threads, size_t shared) {
  BEGIN;
  note(", \"threads\": %d", threads);
  *out = resident;
  END;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t count, CUstream stream) {
  BEGIN;
  note(", \"address\": %llu, \"byte\": %d, \"count\": %zu, \"stream\": %ld", address, byte, count, (long)stream);
  END;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
  long owner = (long)function >> CONTEXT_SHIFT;
  const char *name = (char *)((long)function - (owner << CONTEXT_SHIFT));
  if (owner && owner != (long)contexts[depth]) return CUDA_ERROR_INVALID_HANDLE;
  BEGIN;
  note(", \"is_function\": %d", owner != 0);
  unsigned grid[] = {c->gridDimX, c->gridDimY, c->gridDimZ}, block[] = {c->blockDimX, c->blockDimY, c->blockDimZ};
  note(", \"kernel\": \"%s\", \"stream\": %ld, \"shared\": %u", name, (long)c->hStream, c->sharedMemBytes);
  LIST("grid", grid, 3);
  LIST("block", block, 3);
  for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      note(", \"pdl\": %d", a->value.programmaticStreamSerializationAllowed);
    if (a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) note(", \"cooperative\": %d", a->value.cooperative);
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      note(", \"cluster\": [%u, %u, %u]", a->value.clusterDim.x, a->value.clusterDim.y, a->value.clusterDim.z);
  }
  /* Every argument has at least four bytes. */
  unsigned low_words[32];
  for (int i = 0; i < argument_count; i++) memcpy(&low_words[i], arguments[i], 4);
  LIST("arguments", low_words, argument_count);
  END;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *shape, const cuuint64_t *strides, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  BEGIN;
  LIST("shape", shape, rank);
  note(", \"channels\": %u, \"pixels\": %u, \"lower\": %d, \"upper\": %d", channels, pixels, lower[0], upper[0]);
  END;
}
