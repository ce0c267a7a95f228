/* What a library asks of torch, through its stable C ABI. The runtime passes these functions in once: a library links to
   no torch, so that it outlives the torch that was there at its build. Each returns 0, or an error code. */
#include "kf.h"

/* It takes the address of an at::Tensor, which holds one pointer. */
typedef int32_t (*torch_getter)(void **tensor, int64_t *result);

static torch_getter get_storage_offset, get_storage_bytes;

KF_EXPORT void kf_connect(torch_getter offset, torch_getter bytes) {
  get_storage_offset = offset;
  get_storage_bytes = bytes;
}

/* torch lets a storage be freed or shrunk under its views, as sharded training does with weights. DLPack does not say. */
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

static int32_t (*get_current_device)(int32_t *device);
static int32_t (*allocate_on_gpu)(uint64_t bytes, void **memory);
static int32_t (*free_on_gpu)(void *memory);

KF_EXPORT void kf_connect_allocator(void *current_device, void *allocate, void *free) {
  get_current_device = current_device;
  allocate_on_gpu = allocate;
  free_on_gpu = free;
}

/* This spares a call the making of a tensor. torch's function serves only the current device. */
void *kf_allocate(const kf_call *call, int64_t bytes) {
  int32_t device;
  void *memory;
  if (kf_tables.device_type != kDLCUDA || !allocate_on_gpu) return NULL;
  if (get_current_device(&device) || device != call->device || allocate_on_gpu(bytes, &memory)) return NULL;
  return memory;
}

void kf_free(void *memory) { free_on_gpu(memory); }
