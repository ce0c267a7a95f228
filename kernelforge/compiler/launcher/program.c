/* Calling one kernel as TileLang would: by its own parameters, with no op around it. Its guards check the shapes. */
#include "kf.h"

static bool read_tensor(kf_call *call, int index, const kf_parameter *wanted, const TVMFFIAny *value, int *first) {
  kf_view *view = &call->tensors[index];
  const DLTensor *tensor = kf_as_tensor(value);
  if (!tensor) {
    *view = (kf_view){.rank = wanted->rank, .is_absent = true};
    return value->type_index == kTVMFFINone;
  }
  DLDataType type = tensor->dtype;
  if (type.code >= 32 || !(wanted->type_codes >> type.code & 1) || type.bits * type.lanes != 8 * wanted->item_bytes)
    return false;
  if (tensor->ndim != wanted->rank || (int)tensor->device.device_type != kf_tables.device_type) return false;
  if (*first < 0) *first = index, call->device = tensor->device.device_id;
  view->data = (char *)tensor->data + tensor->byte_offset;
  view->rank = tensor->ndim;
  view->item_bytes = wanted->item_bytes;
  view->is_absent = false;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    view->shape[axis] = tensor->shape[axis];
    view->stride[axis] = kf_stride_of(tensor, axis);
  }
  return tensor->device.device_id == call->device;
}

/* TileLang takes a boolean for a number, and an integer for a boolean. */
static bool read_number(kf_call *call, int index, const kf_scalar *wanted, TVMFFIAny value) {
  if (value.type_index == kTVMFFIBool || value.type_index == kTVMFFIInt)
    value.type_index = wanted->kind == KF_BOOLEAN ? kTVMFFIBool : kTVMFFIInt;
  return kf_read_scalar(call, index, wanted, &value);
}

bool kf_bind_program(kf_call *call, const kf_program *program, const TVMFFIAny *values, int count) {
  const TVMFFIAny *numbers = values + program->tensors, *in_torch = numbers + program->scalars;
  int first = -1;
  if (count != program->tensors + program->scalars + program->inputs) return kf_fail(call, "invalid");
  call->device = 0;
  for (int i = 0; i < program->tensors; i++) {
    if (!read_tensor(call, i, &program->parameters[i], &values[i], &first)) return kf_fail(call, "invalid %d", i);
    if (i >= program->inputs || call->tensors[i].is_absent) continue;
    if (in_torch[i].type_index != kTVMFFIInt || !kf_has_memory(kf_as_tensor(&values[i]), (void *)in_torch[i].v_int64))
      return kf_fail(call, "invalid %d", i);
  }
  for (int i = 0; i < program->scalars; i++)
    if (!read_number(call, i, &program->scalar_types[i], numbers[i]))
      return kf_fail(call, "invalid %d", program->tensors + i);
  return first >= 0 || kf_tables.device_type == kDLCPU || kf_fail(call, "layout 0 a tensor, to say which GPU it is for");
}

/* What `program_entry` in compiler/glue.py has packed. */
KF_EXPORT const char *kf_sources(int kernel) { return kf_tables.kernels[kernel].program->sources; }
