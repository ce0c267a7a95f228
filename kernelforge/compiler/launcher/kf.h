/* What the fixed launcher and the generated tables and glue share. */
#ifndef KF_H
#define KF_H

#include <dlpack/dlpack.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <tvm/ffi/c_api.h>

#define KF_EXPORT __attribute__((visibility("default")))

/* As LIMITS in signature/call.py. `dims` has a place for each distinct size: a dimension, a number or an expression. */
enum { KF_MAX_TENSORS = 64, KF_MAX_SCALARS = 32, KF_MAX_DIMS = 128, KF_MAX_RANK = 8, KF_MAX_SHAPES = 3 };
enum { KF_FAILURE_BYTES = 400, KF_WORKSPACE_ALIGNMENT = 256 };

/* What the caller passed. A tensor is NULL for None, and a dimension of the key is -1 unless it was passed. */
typedef struct {
  const DLTensor *tensors[KF_MAX_TENSORS];
  bool supplies_workspace;   /* so the library may allocate none */
  const DLTensor *workspace; /* which may still be NULL */
  int64_t dims[KF_MAX_DIMS];
} kf_arguments;

/* A tensor as a kernel sees it. Strides count elements. */
typedef struct {
  char *data;
  int rank;
  int item_bytes;
  bool is_absent; /* the caller passed None */
  int64_t shape[KF_MAX_RANK];
  int64_t stride[KF_MAX_RANK];
} kf_view;

/* One call. It lives on the caller's stack, so threads share nothing that changes. */
typedef struct {
  kf_view tensors[KF_MAX_TENSORS];
  union {
    double real;
    int64_t integer; /* or a boolean */
  } scalars[KF_MAX_SCALARS];
  bool is_none[KF_MAX_SCALARS]; /* for each float among them */
  int64_t dims[KF_MAX_DIMS];
  const struct kf_shape *shapes[KF_MAX_TENSORS]; /* in which each tensor was passed */
  int device;
  int multiprocessors;
  unsigned shared_limit; /* the most shared memory that a block can have on the device */
  bool pdl;
  int kernel;
  struct kf_gpu *gpu;
  bool in_primary_context;
  void *stream;
  char *workspace;
  /* A word for the kind of failure, then its details. */
  char failure[KF_FAILURE_BYTES];
} kf_call;

/* ---- Tables, generated for each library ---- */

/* A shape in which a call may pass a tensor: the axis that holds each of its dimensions, or -1 where none does. */
typedef struct kf_shape {
  uint8_t axes;
  int8_t axis_of[KF_MAX_RANK];
} kf_shape;

/* As `Tensor` in signature/parameters.py. */
typedef struct {
  uint8_t type_code, type_bits, type_lanes; /* as in DLPack */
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
  enum { KF_REAL, KF_REAL_OR_NONE, KF_INTEGER, KF_BOOLEAN } kind;
  int64_t lowest, highest; /* of an integer */
} kf_scalar;

typedef struct {
  const kf_tensor *tensors;
  int dims;                 /* those of the shape key come first */
  const int64_t *constants; /* -1 for a dimension that is not a constant */
  /* Whether the sizes that are expressions hold. It fills in the dimensions that only those show. NULL where there are none. */
  bool (*derive)(int64_t *dims);
  int selector; /* which values of the op's keywords it is for */
  int32_t next, count;
} kf_form;

/* A function on the device, which one step of a kernel launches. */
typedef struct {
  const char *symbol;
  int image;
  bool pdl;                     /* it may start while the launch before it drains */
  unsigned cooperative_threads; /* the threads of a block, if all blocks must run at once, or else 0 */
  unsigned shared_bytes;        /* the dynamic part */
} kf_function;

/* A tensor parameter of a program. */
typedef struct {
  uint32_t type_codes; /* a bit for each of DLPack's that it takes */
  uint8_t item_bytes, rank;
} kf_parameter;

/* How a kernel that somebody else's code traced is called by its own parameters. */
typedef struct {
  int inputs, tensors, scalars;
  const kf_parameter *parameters;
  const kf_scalar *scalar_types;
  const char *sources;
} kf_program;

/* One config: all the steps of a call. */
typedef struct {
  int first_function, function_count;
  unsigned shared_bytes; /* the most that a block of any step needs */
  bool is_cooperative;   /* in some step */
  /* NULL if the kernel can take the call; else the index of the tensor at fault, and what it lacks. */
  const char *(*refusal)(const kf_call *);
  /* NULL if it has no workspace. It gives -1 where the size cannot be computed. */
  int64_t (*workspace_bytes)(const kf_call *);
  bool (*run)(kf_call *);
  const kf_program *program; /* NULL for the kernel of a declared op */
} kf_kernel;

typedef struct {
  int device_type;  /* as in DLPack */
  int cuda_version; /* the oldest driver that loads the images, as the driver states it */
  int inputs, tensors, scalars, size_count;
  int key_dims;
  uint8_t at_most[KF_MAX_DIMS];      /* the dimension that each may not exceed, if only itself */
  int64_t multiples[KF_MAX_DIMS];
  uint64_t sizes, any_when_empty;    /* a bit for each dimension of the key, as in signature/call.py */
  uint64_t written, out_may_be;      /* a bit for each tensor */
  bool is_unchecked;                 /* tensors may overlap, and empty results do not end a call, as in TileLang */
  int form_count, kernel_count, function_count, image_count;
  const kf_scalar *scalar_types;
  const kf_form *forms;
  const kf_edge *edges;
  const int32_t *routes; /* runs of kernel indices, each ended by -1 */
  const kf_kernel *kernels;
  const kf_function *functions;
  const unsigned char *const *images; /* the cubins */
} kf_library;

extern const kf_library kf_tables;

/* ---- call.c ---- */

/* Describes a failure, and returns false. */
__attribute__((format(printf, 2, 3))) bool kf_fail(kf_call *call, const char *format, ...);

/* NULL if the value is no tensor. */
const DLTensor *kf_as_tensor(const TVMFFIAny *value);
bool kf_read_scalar(kf_call *call, int index, const kf_scalar *wanted, const TVMFFIAny *value);

/* ---- program.c ---- */

/* The values are the tensors, the scalars, and then `Tensor._cdata` of each input. */
bool kf_bind_program(kf_call *call, const kf_program *program, const TVMFFIAny *values, int count);

/* ---- bind.c ---- */

/* Whether the tensors have a form's dtypes and agree on its dimensions, which this fills in. */
bool kf_bind(kf_call *call, const kf_form *form, const kf_arguments *given);
bool kf_make_views(kf_call *call, const kf_form *form, const kf_arguments *given);
int64_t kf_stride_of(const DLTensor *tensor, int axis);

/* ---- torch.c ---- */

/* `torch_tensor` is the same tensor as torch holds it. */
bool kf_has_memory(const DLTensor *tensor, void *torch_tensor);

/* Memory from torch's allocator for the current stream. NULL means that the runtime must allocate it. */
void *kf_allocate(const kf_call *call, int64_t bytes);
void kf_free(void *memory);

/* ---- overlap.c ---- */

bool kf_is_empty(const kf_view *view);
bool kf_check_overlap(kf_call *call);

/* ---- cuda.c, or cpu.c ---- */

bool kf_open_device(kf_call *call);
bool kf_preload(kf_call *call);

/* These act on the kernel that the call has chosen. */
bool kf_load(kf_call *call);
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
  bool is_im2col; /* then the box has its pixels and its channels */
  int corners[6]; /* the lower, and then the upper */
} kf_tiling;

typedef struct {
  unsigned grid[3], block[3], cluster[3];
} kf_geometry;

bool kf_encode(kf_call *call, kf_tensor_map *map, const kf_tiling *tiling);

/* It does nothing for an absent tensor. */
bool kf_memset(kf_call *call, void *address, int byte, int64_t count);

/* `function` counts within the call's kernel. */
bool kf_launch(kf_call *call, int function, const kf_geometry *geometry, void **arguments);

/* How many blocks of a cooperative function the device holds at once. The kernel must have been loaded. */
int64_t kf_resident_blocks(const kf_call *call, int function);

/* A target's code also runs on later chips, and some of those have less shared memory. */
static inline bool kf_fits_device(const kf_call *call, const kf_kernel *kernel) {
  return kernel->shared_bytes <= call->shared_limit;
}

/* ---- What expressions print to ---- */

static inline int64_t kf_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kf_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t kf_floordiv(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
static inline int64_t kf_floormod(int64_t a, int64_t b) { return a - kf_floordiv(a, b) * b; }
static inline int64_t kf_ceildiv(int64_t a, int64_t b) { return kf_floordiv(a, b) + (a % b != 0); }

#define KF_CHECKED(name)                                                        \
  static inline int64_t kf_checked_##name(int64_t a, int64_t b, bool *failed) { \
    int64_t result;                                                             \
    if (!__builtin_##name##_overflow(a, b, &result)) return result;             \
    *failed = true;                                                             \
    return 0;                                                                   \
  }
KF_CHECKED(add)
KF_CHECKED(sub)
KF_CHECKED(mul)

static inline int64_t kf_checked_divisor(int64_t divisor, bool *failed) {
  if (divisor > 0) return divisor;
  *failed = true;
  return 1;
}

/* Adds a buffer to a workspace that so far has `*total` bytes, and returns where it starts. */
static inline int64_t kf_reserve(int64_t *total, int64_t bytes, bool *failed) {
  if (bytes < 0) *failed = true;
  int64_t start = kf_checked_add(*total, KF_WORKSPACE_ALIGNMENT - 1, failed) & -KF_WORKSPACE_ALIGNMENT;
  *total = kf_checked_add(start, bytes, failed);
  return start;
}

#endif
