/* From a call's tensors to the dimensions of one of the op's forms, and to the views that its kernels take. */
#include <string.h>

#include "kf.h"

/* The declared shape in which a tensor's first axis stands for `leading` axes. */
static const kf_shape *shape_of(const kf_tensor *wanted, const DLTensor *tensor, int leading) {
  for (int i = 0; i < wanted->shape_count && leading >= 0; i++)
    if (wanted->shapes[i].axes - 1 + leading == tensor->ndim) return &wanted->shapes[i];
  return NULL;
}

/* How many of a tensor's axes the first one of its declared shape stands for. */
static int leading_axes(const kf_shape *shape, const DLTensor *tensor) { return tensor->ndim - shape->axes + 1; }

/* Whether a tensor's sizes agree with the dimensions known so far. Each axis may give one that was not known.

   An axis that holds several unknown ones must wait for a later tensor. It sets `postponed`, or fails without that. */
static bool bind_sizes(kf_call *call, const kf_tensor *wanted, const kf_shape *shape, const DLTensor *tensor,
                       bool *postponed) {
  int leading = leading_axes(shape, tensor);
  for (int d = 0; d < wanted->rank;) {
    int axis = shape->axis_of[d], unknowns = 0;
    int64_t size = axis > 0 ? tensor->shape[leading + axis - 1] : 1, known = 1, *unknown = NULL;
    for (int i = 0; axis == 0 && i < leading; i++) size *= tensor->shape[i];
    do {
      int64_t *dim = &call->dims[wanted->dims[d]];
      if (*dim < 0) unknown = dim, unknowns++;
      else if (__builtin_mul_overflow(known, *dim, &known)) return false;
    } while (++d < wanted->rank && axis >= 0 && shape->axis_of[d] == axis);
    if (unknowns > 1) {
      if (!postponed) return false;
      *postponed = true;
      continue;
    }
    if (unknown ? known != 1 && (!known || size % known) : size != known) return false;
    if (unknown) *unknown = known == 1 ? size : size / known;
  }
  return true;
}

bool kf_bind(kf_call *call, const kf_form *form, const kf_arguments *given) {
  const DLTensor *first_folded = NULL;
  int first_leading = 0, folded_dim = 0;
  bool postponed = false;
  for (int d = 0; d < form->dims; d++) call->dims[d] = d < kf_tables.key_dims ? given->dims[d] : form->constants[d];
  for (int i = 0; i < kf_tables.tensors; i++) {
    const kf_tensor *wanted = &form->tensors[i];
    const DLTensor *tensor = given->tensors[i], *alike = given->tensors[wanted->first_alike];
    if (!tensor) {
      if (!wanted->optional) return false;
      continue;
    }
    DLDataType type = tensor->dtype;
    if (type.code != wanted->type_code || type.bits != wanted->type_bits || type.lanes != wanted->type_lanes)
      return false;
    /* The first folded tensor says how many axes are folded. Those that share its first dimension have the same ones. */
    bool follows = wanted->folded && first_folded && wanted->dims[0] == folded_dim;
    int leading = follows ? first_leading : wanted->folded ? leading_axes(wanted->shapes, tensor) : 1;
    const kf_shape *shape = call->shapes[i] = shape_of(wanted, tensor, leading);
    if (!shape || (alike && alike->ndim != tensor->ndim)) return false;
    if (!bind_sizes(call, wanted, shape, tensor, &postponed)) return false;
    if (follows && memcmp(first_folded->shape, tensor->shape, leading * sizeof(int64_t))) return false;
    if (follows || !wanted->folded) continue;
    if (!first_folded) first_folded = tensor, first_leading = leading, folded_dim = wanted->dims[0];
    if (tensor->ndim > first_folded->ndim) return false;
  }
  for (int i = 0; postponed && i < kf_tables.tensors; i++)
    if (given->tensors[i] && !bind_sizes(call, &form->tensors[i], call->shapes[i], given->tensors[i], NULL)) return false;
  if (form->derive && !form->derive(call->dims)) return false;
  for (int d = 0; d < form->dims; d++) call->dims[d] = kf_max(call->dims[d], 0);
  for (int d = 0; d < kf_tables.key_dims; d++) {
    if (call->dims[d] > call->dims[kf_tables.at_most[d]]) return false;
    if (kf_tables.multiples[d] > 1 && call->dims[d] % kf_tables.multiples[d]) return false;
  }
  return true;
}

int64_t kf_stride_of(const DLTensor *tensor, int axis) {
  if (tensor->strides) return tensor->strides[axis];
  int64_t stride = 1;
  while (++axis < tensor->ndim) stride *= tensor->shape[axis];
  return stride;
}

/* Folded tensors become (outer, inner, ...). Finds the first axis of `inner`, where the even steps break. */
static bool find_split(kf_call *call, const kf_form *form, const kf_arguments *given, int *split) {
  *split = 0;
  for (int i = 0; i < kf_tables.tensors; i++) {
    const kf_tensor *wanted = &form->tensors[i];
    const DLTensor *tensor = given->tensors[i];
    if (!tensor || !wanted->folded || !call->dims[wanted->dims[0]]) continue;
    if (tensor->ndim && !tensor->shape[tensor->ndim - 1]) continue;
    for (int axis = 0, previous = -1; axis < leading_axes(call->shapes[i], tensor); axis++) {
      if (tensor->shape[axis] == 1) continue;
      if (previous >= 0 && kf_stride_of(tensor, previous) != kf_stride_of(tensor, axis) * tensor->shape[axis]) {
        if (*split && *split != axis)
          return kf_fail(call, "layout %d leading dimensions that merge into two, at the same place in every tensor", i);
        *split = axis;
      }
      previous = axis;
    }
  }
  return true;
}

/* Sets one axis of a view to stand for a tensor's axes from `first` up to `end`. */
static void merge_axes(kf_view *view, int at, const DLTensor *tensor, int first, int end) {
  view->shape[at] = 1;
  for (int axis = first; axis < end; axis++) {
    view->shape[at] *= tensor->shape[axis];
    if (tensor->shape[axis] != 1) view->stride[at] = kf_stride_of(tensor, axis);
  }
}

static void make_view(kf_call *call, int index, const kf_tensor *wanted, const DLTensor *tensor, int split) {
  kf_view *view = &call->tensors[index];
  view->data = tensor ? (char *)tensor->data + tensor->byte_offset : NULL;
  view->is_absent = !tensor;
  view->item_bytes = wanted->type_bits * wanted->type_lanes / 8;
  view->rank = wanted->rank + wanted->folded;
  view->shape[0] = 1;
  for (int d = 0; d < wanted->rank; d++) view->shape[d + wanted->folded] = call->dims[wanted->dims[d]];
  if (tensor) {
    const kf_shape *shape = call->shapes[index];
    int leading = leading_axes(shape, tensor);
    for (int d = wanted->rank - 1; d >= wanted->folded; d--) {
      int axis = shape->axis_of[d], at = d + wanted->folded;
      if (axis < 0) continue;
      bool shares_axis = d + 1 < wanted->rank && shape->axis_of[d + 1] == axis;
      view->stride[at] =
          shares_axis ? view->stride[at + 1] * view->shape[at + 1] : kf_stride_of(tensor, leading + axis - 1);
    }
    if (wanted->folded) {
      merge_axes(view, 0, tensor, 0, kf_min(split, leading));
      merge_axes(view, 1, tensor, kf_min(split, leading), leading);
    }
  }
  /* An axis of size 1 can have any stride, and an absent tensor has none. Give them the ones that kernels expect. */
  int64_t packed = 1;
  for (int axis = view->rank - 1; axis >= 0; axis--) {
    if (!tensor || view->shape[axis] == 1) view->stride[axis] = packed;
    packed = view->stride[axis] * view->shape[axis];
  }
}

bool kf_make_views(kf_call *call, const kf_form *form, const kf_arguments *given) {
  int split;
  if (!find_split(call, form, given, &split)) return false;
  for (int i = 0; i < kf_tables.tensors; i++) {
    const DLTensor *tensor = given->tensors[i];
    make_view(call, i, &form->tensors[i], tensor, split);
    if (tensor && !tensor->data && !kf_is_empty(&call->tensors[i])) return kf_fail(call, "invalid %d", i);
  }
  return true;
}
