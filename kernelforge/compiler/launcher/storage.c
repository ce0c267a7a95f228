/* Whether a tensor's elements lie inside its storage. DLPack does not say, so torch is asked, through its stable C ABI.

   torch lets a storage be freed or shrunk under its views, as sharded training does with weights. */
#include "kf.h"

/* It takes the address of an at::Tensor, which holds one pointer. It returns 0, or an error code. */
typedef int32_t (*torch_getter)(void **tensor, int64_t *result);

static torch_getter get_storage_offset, get_storage_bytes;

/* The runtime calls this once. A library links to no torch, so that it outlives the torch that was there at its build. */
KF_EXPORT void kf_connect(torch_getter offset, torch_getter bytes) {
  get_storage_offset = offset;
  get_storage_bytes = bytes;
}

bool kf_has_memory(const DLTensor *tensor, void *torch_tensor) {
  int64_t last = 0, offset, bytes;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (!tensor->shape[axis]) return true;
    last += (tensor->shape[axis] - 1) * kf_stride_of(tensor, axis);
  }
  if (get_storage_offset(&torch_tensor, &offset) || get_storage_bytes(&torch_tensor, &bytes)) return false;
  int64_t item_bytes = tensor->dtype.bits * tensor->dtype.lanes / 8;
  uintptr_t storage = (uintptr_t)tensor->data + tensor->byte_offset - offset * item_bytes;
  return storage && (offset + last + 1) * item_bytes <= bytes;
}
