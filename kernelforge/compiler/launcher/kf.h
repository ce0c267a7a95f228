/* What the fixed launcher and the generated tables and glue share. */
#ifndef KF_H
#define KF_H

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KF_EXPORT __attribute__((visibility("default")))

enum { KF_MAX_TENSORS = 12, KF_MAX_SCALARS = 8, KF_MAX_DIMS = 12, KF_MAX_RANK = 6, KF_MAX_SHAPES = 3 };
enum { KF_FAILURE_BYTES = 400 };

/* What the caller passed. A tensor is NULL for None, and a dimension is -1 until a tensor gives it. */
typedef struct {
  const DLTensor *tensors[KF_MAX_TENSORS];
  int64_t dims[KF_MAX_DIMS];
} kf_arguments;

/* A tensor as a kernel sees it. Strides count elements. */
typedef struct {
  char *data;
  int rank;
  int item_bytes;
  int64_t shape[KF_MAX_RANK];
  int64_t stride[KF_MAX_RANK];
} kf_view;

/* One call. It lives on the caller's stack, so threads share nothing that changes. */
typedef struct {
  kf_view tensors[KF_MAX_TENSORS];
  double scalars[KF_MAX_SCALARS];
  int64_t dims[KF_MAX_DIMS];
  const struct kf_shape *shapes[KF_MAX_TENSORS]; /* in which each tensor was passed */
  int device;
  int multiprocessors;
  unsigned shared_limit; /* the most shared memory that a block can have on the device */
  bool pdl;
  int kernel;
  struct kf_gpu *gpu;
  bool in_primary_context;
  /* A word for the kind of failure, then its details. */
  char failure[KF_FAILURE_BYTES];
} kf_call;

/* ---- Tables, generated for each library ---- */

/* A shape in which a call may pass a tensor: the axis that holds each of its dimensions, or -1 where none does. */
typedef struct kf_shape {
  uint8_t axes;
  int8_t axis_of[KF_MAX_RANK];
} kf_shape;

/* As `Tensor` in signature.py. */
typedef struct {
  uint8_t type_code, type_bits; /* as in DLPack */
  uint8_t rank;
  bool folded, optional;
  uint8_t first_alike; /* the tensor whose rank it must have */
  uint8_t dims[KF_MAX_RANK];
  uint8_t shape_count;
  kf_shape shapes[KF_MAX_SHAPES];
} kf_tensor;

/* An edge of the decision tree, which has a level for each dimension. The edges that follow it are
   `count` sorted ones from index `next`. On the last level, `next` is an index into the routes. */
typedef struct {
  int64_t lo, hi;
  int32_t next, count;
} kf_edge;

typedef struct {
  kf_tensor tensors[KF_MAX_TENSORS];
  int selector; /* which values of the op's keywords it is for */
  int32_t next, count;
} kf_form;

typedef struct {
  const char *symbol;
  int object;
  bool waits; /* for the previous kernel, before it touches global memory */
  unsigned shared_bytes, static_shared_bytes;
  /* NULL if the kernel can take the call; else the index of the tensor at fault, and what it lacks. */
  const char *(*refusal)(const kf_call *);
  bool (*run)(kf_call *);
} kf_kernel;

typedef struct {
  int device_type;  /* as in DLPack */
  int cuda_version; /* the oldest driver that loads the objects, as the driver states it */
  int inputs, tensors, scalars, size_count;
  int key_dims, dims;                /* those of the shape key come first */
  int64_t constants[KF_MAX_DIMS];    /* -1 for a dimension that is not a constant */
  uint8_t at_most[KF_MAX_DIMS];      /* the dimension that each may not exceed, if only itself */
  unsigned sizes, any_when_empty;    /* a bit for each dimension, as in signature.py */
  unsigned written, out_may_be;      /* a bit for each tensor */
  int form_count, kernel_count, object_count;
  const kf_form *forms;
  const kf_edge *edges;
  const int32_t *routes; /* runs of kernel indices, each ended by -1 */
  const kf_kernel *kernels;
  const unsigned char *const *objects;
} kf_library;

extern const kf_library kf_tables;

/* ---- call.c ---- */

/* Describes a failure, and returns false. */
__attribute__((format(printf, 2, 3))) bool kf_fail(kf_call *call, const char *format, ...);

/* ---- bind.c ---- */

/* Whether the tensors have a form's dtypes and agree on its dimensions, which this fills in. */
bool kf_bind(kf_call *call, const kf_form *form, const kf_arguments *given);
bool kf_make_views(kf_call *call, const kf_form *form, const kf_arguments *given);
int64_t kf_stride_of(const DLTensor *tensor, int axis);

/* ---- storage.c ---- */

/* `torch_tensor` is the same tensor as torch holds it. */
bool kf_has_memory(const DLTensor *tensor, void *torch_tensor);

/* ---- overlap.c ---- */

bool kf_is_empty(const kf_view *view);
bool kf_check_overlap(kf_call *call);

/* ---- cuda.c, or cpu.c ---- */

bool kf_open_device(kf_call *call);
bool kf_preload(kf_call *call);

/* Runs the kernel that the call has chosen. */
bool kf_run(kf_call *call);

/* ---- cuda.c, for the glue ---- */

typedef struct {
  _Alignas(128) unsigned char opaque[128];
} kf_tensor_map;

typedef struct {
  int type, rank;
  void *address;
  uint64_t shape[5], byte_strides[4];
  uint32_t box[5], element_strides[5];
  int interleave, swizzle, l2_promotion, fill;
} kf_tiling;

typedef struct {
  unsigned grid[3], block[3], cluster[3];
} kf_geometry;

bool kf_encode(kf_call *call, kf_tensor_map *map, const kf_tiling *tiling);
bool kf_launch(kf_call *call, const kf_geometry *geometry, void **arguments);

/* A target's code also runs on later chips, and some of those have less shared memory. */
static inline bool kf_fits_device(const kf_call *call, const kf_kernel *kernel) {
  return kernel->shared_bytes + kernel->static_shared_bytes <= call->shared_limit;
}

static inline int64_t kf_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kf_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t kf_floordiv(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
static inline int64_t kf_floormod(int64_t a, int64_t b) { return a - kf_floordiv(a, b) * b; }

#endif
