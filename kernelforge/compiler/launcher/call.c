/* The library's entry points: check a call's arguments, find its kernel, and run it.

   A call and a preload return None, or a string that starts with the kind of failure. The runtime turns that into an
   exception. Libraries outlive the kernelforge that built them, so this protocol is part of the cache format. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kf.h"

/* The mode, which is the first argument of a call, by its bits. runtime/native.py writes it.

   The selector stands for the values of the op's keywords. Its two parts keep it where earlier libraries have it. */
static bool asks_for_pdl(int64_t mode) { return mode & 1; }
static bool is_dry_run(int64_t mode) { return mode >> 1 & 1; }
static int selector_of(int64_t mode) { return (mode >> 2 & 63) | (mode >> 40 & 0xFFFF) << 6; }
/* 1 + the index of a kernel to run in place of the one that dispatch would pick, or else 0. */
static int32_t pinned_kernel(int64_t mode) { return mode >> 8 & 0xFFFFFF; }
static bool supplies_workspace(int64_t mode) { return mode >> 32 & 1; }
/* The pinned kernel is called by its own parameters, as in program.c. */
static bool calls_program(int64_t mode) { return mode >> 33 & 1; }

bool kf_fail(kf_call *call, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(call->failure, sizeof call->failure, format, values);
  va_end(values);
  return false;
}

const DLTensor *kf_as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)((const char *)value->v_obj + sizeof(TVMFFIObject));
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

bool kf_read_scalar(kf_call *call, int index, const kf_scalar *wanted, const TVMFFIAny *value) {
  switch (wanted->kind) {
    case KF_INTEGER:
      call->scalars[index].integer = value->v_int64;
      return value->type_index == kTVMFFIInt && wanted->lowest <= value->v_int64 && value->v_int64 <= wanted->highest;
    case KF_BOOLEAN:
      call->scalars[index].integer = value->v_int64 != 0;
      return value->type_index == kTVMFFIBool;
    default:
      call->is_none[index] = value->type_index == kTVMFFINone;
      if (value->type_index == kTVMFFIFloat) call->scalars[index].real = value->v_float64;
      else if (value->type_index == kTVMFFIInt) call->scalars[index].real = (double)value->v_int64;
      else if (value->type_index == kTVMFFINone && wanted->kind == KF_REAL_OR_NONE) call->scalars[index].real = 0;
      else return false;
      return true;
  }
}

static bool read_arguments(kf_call *call, const TVMFFIAny *values, kf_arguments *given) {
  for (int i = 0; i < kf_tables.tensors; i++, values++) {
    const DLTensor *tensor = given->tensors[i] = kf_as_tensor(values);
    if (i && values->type_index == kTVMFFINone) continue;
    if (!tensor || (int)tensor->device.device_type != kf_tables.device_type) return false;
    if (tensor->device.device_id != given->tensors[0]->device.device_id) return false;
  }
  call->device = given->tensors[0]->device.device_id;
  for (int i = 0; i < kf_tables.scalars; i++, values++)
    if (!kf_read_scalar(call, i, &kf_tables.scalar_types[i], values)) return false;
  for (int d = 0; d < kf_tables.key_dims; d++) {
    given->dims[d] = -1;
    if (!(kf_tables.sizes >> d & 1)) continue;
    if (values->type_index != kTVMFFIInt || values->v_int64 < 1) return false;
    given->dims[d] = values++->v_int64;
  }
  return true;
}

/* `values` holds torch's own pointer for each of the first `count` tensors. */
static bool check_memory(const TVMFFIAny *values, int count, const kf_arguments *given) {
  for (int i = 0; i < count; i++) {
    if (!given->tensors[i]) continue;
    if (values[i].type_index != kTVMFFIInt || !kf_has_memory(given->tensors[i], (void *)values[i].v_int64)) return false;
  }
  return true;
}

/* Walks the decision tree from the level of dimension `d`. */
static const int32_t *find_route(const kf_call *call, int d, int32_t next, int32_t count) {
  for (; d < kf_tables.key_dims; d++) {
    int32_t lo = next, hi = next + count;
    /* A sum over nothing, or a call without an optional tensor, still has work to do. No edge holds 0, so any will. */
    if (!call->dims[d] && kf_tables.any_when_empty >> d & 1) {
      const int32_t *route = NULL;
      for (; lo < hi && !route; lo++)
        route = find_route(call, d + 1, kf_tables.edges[lo].next, kf_tables.edges[lo].count);
      return route;
    }
    while (lo < hi) {
      int32_t middle = lo + (hi - lo) / 2;
      if (kf_tables.edges[middle].hi < call->dims[d]) lo = middle + 1;
      else hi = middle;
    }
    if (lo == next + count || kf_tables.edges[lo].lo > call->dims[d]) return NULL;
    next = kf_tables.edges[lo].next;
    count = kf_tables.edges[lo].count;
  }
  return &kf_tables.routes[next];
}

/* An op with outputs is judged by those alone: with no batch to serve, it leaves a pool as it is. */
static bool has_nothing_to_do(const kf_call *call) {
  for (int i = kf_tables.inputs < kf_tables.tensors ? kf_tables.inputs : 0; i < kf_tables.tensors; i++)
    if (kf_tables.written >> i & 1 && !kf_is_empty(&call->tensors[i])) return false;
  return true;
}

/* Where the library cannot get the workspace, the runtime allocates it and calls again. That is also how running out of
   memory becomes torch's own error. */
static bool run_with_workspace(kf_call *call, int64_t bytes, const kf_arguments *given) {
  const DLTensor *supplied = given->workspace;
  if (supplied && supplied->ndim == 1 && supplied->shape[0] >= bytes) {
    call->workspace = (char *)supplied->data + supplied->byte_offset;
    return kf_run(call);
  }
  call->workspace = given->supplies_workspace ? NULL : kf_allocate(call, bytes);
  if (!call->workspace) return kf_fail(call, "workspace %lld", (long long)bytes);
  bool done = kf_run(call);
  /* The allocator gives it next only to later work on the same stream. */
  kf_free(call->workspace);
  return done;
}

static bool follow_route(kf_call *call, const int32_t *route, const kf_arguments *given, bool dry_run) {
  if (!kf_open_device(call)) return false;
  const char *refusal = "";
  for (; *route >= 0; route++) {
    const kf_kernel *kernel = &kf_tables.kernels[call->kernel = *route];
    bool fits = kf_fits_device(call, kernel);
    /* Only the driver knows how many blocks run at once, which is one of such a kernel's guards. */
    if (kernel->is_cooperative && fits && !kf_load(call)) return false;
    if ((fits || !kernel->is_cooperative) && (refusal = kernel->refusal(call))) continue;
    if (!fits)
      return kf_fail(call, "unavailable its kernel needs %u bytes of shared memory, and a block on this GPU has %u",
                     kernel->shared_bytes, call->shared_limit);
    int64_t bytes = kernel->workspace_bytes ? kernel->workspace_bytes(call) : 0;
    if (bytes < 0) return kf_fail(call, "layout 0 a workspace whose size is neither negative nor past 2^63 bytes");
    if (dry_run) return true;
    call->workspace = NULL;
    return bytes ? run_with_workspace(call, bytes, given) : kf_run(call);
  }
  return kf_fail(call, "layout %s", refusal);
}

static bool serve_program(kf_call *call, int64_t mode, const TVMFFIAny *values, int count, const kf_arguments *given) {
  const int32_t only[] = {pinned_kernel(mode) - 1, -1};
  if (*only < 0 || *only >= kf_tables.kernel_count || !kf_tables.kernels[*only].program) return kf_fail(call, "invalid");
  return kf_bind_program(call, kf_tables.kernels[*only].program, values, count) &&
         follow_route(call, only, given, is_dry_run(mode));
}

static bool serve(kf_call *call, const TVMFFIAny *values, int32_t count) {
  if (count < 1 || values[0].type_index != kTVMFFIInt) return kf_fail(call, "invalid");
  int64_t mode = values[0].v_int64;
  kf_arguments given;
  given.supplies_workspace = supplies_workspace(mode);
  given.workspace = given.supplies_workspace ? kf_as_tensor(&values[--count]) : NULL;
  call->pdl = asks_for_pdl(mode);
  if (calls_program(mode)) return serve_program(call, mode, values + 1, count - 1, &given);
  int required = 1 + kf_tables.tensors + kf_tables.scalars + kf_tables.size_count;
  int32_t pinned = pinned_kernel(mode);
  if (count < required || count > required + kf_tables.tensors || mode < 0 || pinned > kf_tables.kernel_count ||
      !read_arguments(call, values + 1, &given) || !check_memory(values + required, count - required, &given))
    return kf_fail(call, "invalid");
  int selector = selector_of(mode);

  bool valid = false;
  for (const kf_form *form = kf_tables.forms; form < kf_tables.forms + kf_tables.form_count; form++) {
    if (form->selector != selector || !kf_bind(call, form, &given)) continue;
    valid = true;
    if (!kf_make_views(call, form, &given)) return false;
    if (!kf_tables.is_unchecked && !kf_check_overlap(call)) return false;
    if (!kf_tables.is_unchecked && has_nothing_to_do(call)) return true;
    const int32_t only[] = {pinned - 1, -1};
    const int32_t *route = pinned ? only : find_route(call, 0, form->next, form->count);
    if (route) return follow_route(call, route, &given, is_dry_run(mode));
  }
  return kf_fail(call, valid ? "miss" : "invalid");
}

static int finish(const kf_call *call, bool done, TVMFFIAny *result) {
  if (done) return 0;
  TVMFFIByteArray text = {call->failure, strlen(call->failure)};
  return TVMFFIStringFromByteArray(&text, result);
}

/* Arguments: the mode, every input and output, every scalar, then the dimensions that are passed as integers.
   After those may come `Tensor._cdata` of the first few tensors, which are then checked against their storages.
   Last, if the mode says so, comes the workspace: a tensor of bytes, or None to ask for its size. */
KF_EXPORT int __tvm_ffi_call(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  kf_call call;
  return finish(&call, serve(&call, values, count), result);
}

KF_EXPORT int kf_has_workspace(void) {
  for (int i = 0; i < kf_tables.kernel_count; i++)
    if (kf_tables.kernels[i].workspace_bytes) return true;
  return false;
}

/* Argument: a device's index. */
KF_EXPORT int __tvm_ffi_preload(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  kf_call call;
  if (count != 1 || values[0].type_index != kTVMFFIInt) return finish(&call, kf_fail(&call, "invalid"), result);
  call.device = (int)values[0].v_int64;
  return finish(&call, kf_open_device(&call) && kf_preload(&call), result);
}
