/* The library's entry points: check a call's arguments, find its kernel, and run it.

   Both return None, or a string that starts with the kind of failure. runtime/dispatch.py turns that into an
   exception. Libraries outlive the kernelforge that built them, so this protocol is part of the cache format. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "kf.h"

/* The first argument of a call. The bits from SELECTOR_SHIFT stand for the values of the op's keywords, and those from
   PINNED_SHIFT hold 1 + a kernel's index, to bypass dispatch. */
enum { MODE_PDL = 1, MODE_DRY_RUN = 2, SELECTOR_SHIFT = 2, PINNED_SHIFT = 8 };

bool kf_fail(kf_call *call, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(call->failure, sizeof call->failure, format, values);
  va_end(values);
  return false;
}

static const DLTensor *as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)((const char *)value->v_obj + sizeof(TVMFFIObject));
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

static bool read_arguments(kf_call *call, const TVMFFIAny *values, kf_arguments *given) {
  for (int i = 0; i < kf_tables.tensors; i++, values++) {
    const DLTensor *tensor = given->tensors[i] = as_tensor(values);
    if (i && values->type_index == kTVMFFINone) continue;
    if (!tensor || (int)tensor->device.device_type != kf_tables.device_type) return false;
    if (tensor->device.device_id != given->tensors[0]->device.device_id) return false;
  }
  call->device = given->tensors[0]->device.device_id;
  for (int i = 0; i < kf_tables.scalars; i++, values++) {
    if (values->type_index == kTVMFFIFloat) call->scalars[i] = values->v_float64;
    else if (values->type_index == kTVMFFIInt) call->scalars[i] = (double)values->v_int64;
    else if (values->type_index == kTVMFFINone) call->scalars[i] = 0;
    else return false;
  }
  memcpy(given->dims, kf_tables.constants, sizeof given->dims);
  for (int d = 0; d < kf_tables.key_dims; d++) {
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

static bool follow_route(kf_call *call, const int32_t *route, bool dry_run) {
  if (!kf_open_device(call)) return false;
  const char *refusal = "";
  for (; *route >= 0; route++) {
    const kf_kernel *kernel = &kf_tables.kernels[call->kernel = *route];
    if ((refusal = kernel->refusal(call))) continue;
    if (kf_fits_device(call, kernel)) return dry_run || kf_run(call);
    return kf_fail(call, "unavailable its kernel needs %u bytes of shared memory, and a block on this GPU has %u",
                   kernel->shared_bytes + kernel->static_shared_bytes, call->shared_limit);
  }
  return kf_fail(call, "layout %s", refusal);
}

static bool serve(kf_call *call, const TVMFFIAny *values, int32_t count) {
  kf_arguments given;
  int required = 1 + kf_tables.tensors + kf_tables.scalars + kf_tables.size_count;
  if (count < required || count > required + kf_tables.tensors || values[0].type_index != kTVMFFIInt ||
      !read_arguments(call, values + 1, &given) || !check_memory(values + required, count - required, &given))
    return kf_fail(call, "invalid");
  int64_t mode = values[0].v_int64, pinned = mode >> PINNED_SHIFT;
  if (pinned < 0 || pinned > kf_tables.kernel_count) return kf_fail(call, "invalid");
  call->pdl = mode & MODE_PDL;
  int selector = (mode & ((1 << PINNED_SHIFT) - 1)) >> SELECTOR_SHIFT;

  bool valid = false;
  for (const kf_form *form = kf_tables.forms; form < kf_tables.forms + kf_tables.form_count; form++) {
    if (form->selector != selector || !kf_bind(call, form, &given)) continue;
    valid = true;
    if (!kf_make_views(call, form, &given) || !kf_check_overlap(call)) return false;
    if (has_nothing_to_do(call)) return true;
    const int32_t only[] = {(int32_t)pinned - 1, -1};
    const int32_t *route = pinned ? only : find_route(call, 0, form->next, form->count);
    if (route) return follow_route(call, route, mode & MODE_DRY_RUN);
  }
  return kf_fail(call, valid ? "miss" : "invalid");
}

static int finish(const kf_call *call, bool done, TVMFFIAny *result) {
  if (done) return 0;
  TVMFFIByteArray text = {call->failure, strlen(call->failure)};
  return TVMFFIStringFromByteArray(&text, result);
}

/* Arguments: the mode, every input and output, every scalar, then the dimensions that are passed as integers.
   After those may come `Tensor._cdata` of the first few tensors, which are then checked against their storages. */
KF_EXPORT int __tvm_ffi_call(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  kf_call call;
  return finish(&call, serve(&call, values, count), result);
}

/* Argument: a device's index. */
KF_EXPORT int __tvm_ffi_preload(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
  kf_call call;
  if (count != 1 || values[0].type_index != kTVMFFIInt) return finish(&call, kf_fail(&call, "invalid"), result);
  call.device = (int)values[0].v_int64;
  return finish(&call, kf_open_device(&call) && kf_preload(&call), result);
}
