/* The library's entry points: check a call's arguments, find its kernel, and run it.

   Both return None, or a string that starts with the kind of failure. runtime/dispatch.py turns that into an
   exception. Libraries outlive the kernelforge that built them, so this protocol is part of the cache format. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "kf.h"

#define KF_EXPORT __attribute__((visibility("default")))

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

static bool read_arguments(kf_call *call, const TVMFFIAny *values, const DLTensor **tensors) {
  for (int i = 0; i < kf_tables.tensors; i++) {
    const DLTensor *tensor = tensors[i] = as_tensor(values++);
    if (!tensor || (int)tensor->device.device_type != kf_tables.device_type) return false;
    if (tensor->device.device_id != tensors[0]->device.device_id) return false;
  }
  call->device = tensors[0]->device.device_id;
  for (int i = 0; i < kf_tables.scalars; i++, values++) {
    if (values->type_index == kTVMFFIFloat) call->scalars[i] = values->v_float64;
    else if (values->type_index == kTVMFFIInt) call->scalars[i] = (double)values->v_int64;
    else if (values->type_index == kTVMFFINone) call->scalars[i] = 0;
    else return false;
  }
  return true;
}

/* How many of a tensor's axes its first dimension stands for. */
static int leading_axes(const kf_tensor *wanted, const DLTensor *tensor) { return tensor->ndim - wanted->rank + 1; }

/* Whether the tensors have a form's dtypes and agree on its dimensions, which this fills in. */
static bool bind(kf_call *call, const kf_form *form, const DLTensor **tensors) {
  const int64_t *folded_shape = NULL;
  int folded_axes = 0;
  for (int d = 0; d < kf_tables.dims; d++) call->dims[d] = -1;
  for (int i = 0; i < kf_tables.tensors; i++) {
    const kf_tensor *wanted = &form->tensors[i];
    const DLTensor *tensor = tensors[i];
    DLDataType type = tensor->dtype;
    if (type.code != wanted->type_code || type.bits != wanted->type_bits || type.lanes != 1) return false;
    int leading = leading_axes(wanted, tensor);
    if (wanted->folded ? leading < 0 : leading != 1) return false;
    if (wanted->folded) {
      if (!folded_shape) folded_shape = tensor->shape, folded_axes = leading;
      if (leading != folded_axes || memcmp(folded_shape, tensor->shape, leading * sizeof(int64_t))) return false;
    }
    int64_t first = 1;
    for (int axis = 0; axis < leading; axis++) first *= tensor->shape[axis];
    for (int d = 0; d < wanted->rank; d++) {
      int64_t size = d ? tensor->shape[leading + d - 1] : first, *known = &call->dims[wanted->dims[d]];
      if (*known >= 0 && *known != size) return false;
      *known = size;
    }
  }
  return true;
}

static int64_t stride_of(const DLTensor *tensor, int axis) {
  if (tensor->strides) return tensor->strides[axis];
  int64_t stride = 1;
  while (++axis < tensor->ndim) stride *= tensor->shape[axis];
  return stride;
}

/* Folded tensors become (outer, inner, ...). Finds the first axis of `inner`, where the even steps break. */
static bool find_split(kf_call *call, const kf_form *form, const DLTensor **tensors, int *split) {
  *split = 0;
  for (int i = 0; i < kf_tables.tensors; i++) {
    const DLTensor *tensor = tensors[i];
    if (!form->tensors[i].folded || !call->dims[form->tensors[i].dims[0]]) continue;
    if (tensor->ndim && !tensor->shape[tensor->ndim - 1]) continue;
    for (int axis = 0, previous = -1; axis < leading_axes(&form->tensors[i], tensor); axis++) {
      if (tensor->shape[axis] == 1) continue;
      if (previous >= 0 && stride_of(tensor, previous) != stride_of(tensor, axis) * tensor->shape[axis]) {
        if (*split && *split != axis)
          return kf_fail(call, "layout %d leading dimensions that merge into two, at the same place in every tensor", i);
        *split = axis;
      }
      previous = axis;
    }
  }
  return true;
}

/* Appends one axis to a view, in place of a tensor's axes from `first` up to `end`. */
static void merge_axes(kf_view *view, const DLTensor *tensor, int first, int end) {
  int64_t size = 1, stride = 0;
  for (int axis = first; axis < end; axis++) {
    size *= tensor->shape[axis];
    if (tensor->shape[axis] != 1) stride = stride_of(tensor, axis);
  }
  view->shape[view->rank] = size;
  view->stride[view->rank++] = stride;
}

static bool make_views(kf_call *call, const kf_form *form, const DLTensor **tensors) {
  int split;
  if (!find_split(call, form, tensors, &split)) return false;
  for (int i = 0; i < kf_tables.tensors; i++) {
    const DLTensor *tensor = tensors[i];
    kf_view *view = &call->tensors[i];
    view->data = (char *)tensor->data + tensor->byte_offset;
    view->item_bytes = tensor->dtype.bits / 8;
    view->rank = 0;
    int axis = 0;
    if (form->tensors[i].folded) {
      axis = leading_axes(&form->tensors[i], tensor);
      merge_axes(view, tensor, 0, split);
      merge_axes(view, tensor, split, axis);
    }
    for (; axis < tensor->ndim; axis++) merge_axes(view, tensor, axis, axis + 1);
    /* An axis of size 1 can have any stride. Give it the one that kernels expect. */
    int64_t packed = 1;
    for (axis = view->rank - 1; axis >= 0; axis--) {
      if (view->shape[axis] == 1) view->stride[axis] = packed;
      packed = view->stride[axis] * view->shape[axis];
    }
    if (!tensor->data && !kf_is_empty(view)) return kf_fail(call, "invalid %d", i);
  }
  return true;
}

/* Walks the decision tree from the level of dimension `d`. */
static const int32_t *find_route(const kf_call *call, int d, int32_t next, int32_t count) {
  for (; d < kf_tables.dims; d++) {
    int32_t lo = next, hi = next + count;
    /* A sum over nothing still has an output to write. No range holds 0, so any range serves it. */
    if (!call->dims[d] && kf_tables.ranged >> d & 1) {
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

static bool outputs_are_empty(const kf_call *call) {
  for (int i = kf_tables.inputs; i < kf_tables.tensors; i++)
    if (!kf_is_empty(&call->tensors[i])) return false;
  return true;
}

static bool follow_route(kf_call *call, const int32_t *route, bool dry_run) {
  if (!kf_open_device(call)) return false;
  const char *refusal = "";
  for (; *route >= 0; route++) {
    call->kernel = *route;
    if (!(refusal = kf_tables.kernels[*route].refusal(call))) return dry_run || kf_run(call);
  }
  return kf_fail(call, "layout %s", refusal);
}

static bool serve(kf_call *call, const TVMFFIAny *values, int32_t count) {
  const DLTensor *tensors[KF_MAX_TENSORS];
  if (count != 1 + kf_tables.tensors + kf_tables.scalars || values[0].type_index != kTVMFFIInt ||
      !read_arguments(call, values + 1, tensors))
    return kf_fail(call, "invalid");
  int64_t mode = values[0].v_int64, pinned = mode >> PINNED_SHIFT;
  if (pinned < 0 || pinned > kf_tables.kernel_count) return kf_fail(call, "invalid");
  call->pdl = mode & MODE_PDL;
  int selector = (mode & ((1 << PINNED_SHIFT) - 1)) >> SELECTOR_SHIFT;

  bool valid = false;
  for (const kf_form *form = kf_tables.forms; form < kf_tables.forms + kf_tables.form_count; form++) {
    if (form->selector != selector || !bind(call, form, tensors)) continue;
    valid = true;
    if (!make_views(call, form, tensors) || !kf_check_overlap(call)) return false;
    if (outputs_are_empty(call)) return true;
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

/* Arguments: the mode, every input and output, then every scalar. */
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
