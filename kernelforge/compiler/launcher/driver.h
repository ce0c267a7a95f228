/* The part of the CUDA driver's ABI that the launcher uses. Stating it here lets a library link with no CUDA installed. */
#ifndef KF_DRIVER_H
#define KF_DRIVER_H

#include <stddef.h>
#include <stdint.h>

enum {
  DEVICE_MULTIPROCESSOR_COUNT = 16,
  DEVICE_MAX_SHARED_BYTES_A_BLOCK = 97,
  FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
  LAUNCH_COOPERATIVE = 2,
  LAUNCH_CLUSTER_DIMENSION = 4,
  LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
};

typedef struct {
  int id;
  union {
    _Alignas(8) char padding[64];
    unsigned cluster[3];
    int is_on;
  } value;
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  launch_attribute *attributes;
  unsigned attribute_count;
} launch_config;

/* Each function's name and parameters. All return 0, or an error code. */
#define DRIVER_FUNCTIONS(F)                                                                                      \
  F(cuInit, unsigned)                                                                                            \
  F(cuGetErrorName, int, const char **)                                                                          \
  F(cuDeviceGet, int *, int)                                                                                     \
  F(cuDeviceGetAttribute, int *, int, int)                                                                       \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                                      \
  F(cuCtxGetCurrent, void **)                                                                                    \
  F(cuCtxPushCurrent_v2, void *)                                                                                 \
  F(cuCtxPopCurrent_v2, void **)                                                                                 \
  F(cuCtxGetDevice, int *)                                                                                       \
  F(cuLibraryLoadData, void **, const void *, int *, void **, unsigned, int *, void **, unsigned)                \
  F(cuLibraryGetKernel, void **, void *, const char *)                                                           \
  F(cuKernelSetAttribute, int, int, void *, int)                                                                 \
  F(cuKernelGetFunction, void **, void *)                                                                        \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                                     \
  F(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                                      \
  F(cuLaunchKernelEx, const launch_config *, void *, void **, void **)                                           \
  F(cuTensorMapEncodeTiled, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *, \
    const uint32_t *, int, int, int, int)                                                                        \
  F(cuTensorMapEncodeIm2col, void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const int *,     \
    const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int)

#endif
