/* Whether a written tensor shares memory with another, or with itself. Where that is not ruled out, it counts as so. */
#include "kf.h"

bool kf_is_empty(const kf_view *view) {
  for (int axis = 0; axis < view->rank; axis++)
    if (!view->shape[axis]) return true;
  return false;
}

/* The bytes from a view's first element to the end of its last. A `pitch` leaves out axes that step by multiples of it. */
static int64_t extent(const kf_view *view, int64_t pitch) {
  int64_t bytes = view->item_bytes;
  for (int axis = 0; axis < view->rank; axis++) {
    int64_t step = view->stride[axis] * view->item_bytes;
    if (!pitch || step % pitch) bytes += (view->shape[axis] - 1) * step;
  }
  return bytes;
}

/* Elements are distinct if each axis steps past all that the finer axes reach. */
static bool overlaps_itself(const kf_view *view) {
  for (int axis = 0; axis < view->rank; axis++) {
    if (view->shape[axis] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < view->rank; other++)
      if (other != axis && view->stride[other] <= view->stride[axis])
        reach += (view->shape[other] - 1) * view->stride[other];
    if (view->stride[axis] <= reach) return true;
  }
  return false;
}

/* Whether two views are the same but for axes of size 1. */
static bool same(const kf_view *a, const kf_view *b) {
  if (a->data != b->data || a->item_bytes != b->item_bytes) return false;
  for (int i = 0, j = 0;; i++, j++) {
    while (i < a->rank && a->shape[i] == 1) i++;
    while (j < b->rank && b->shape[j] == 1) j++;
    if (i == a->rank || j == b->rank) return i == a->rank && j == b->rank;
    if (a->shape[i] != b->shape[j] || a->stride[i] != b->stride[j]) return false;
  }
}

static bool overlap(const kf_view *a, const kf_view *b) {
  int64_t gap = (int64_t)((uintptr_t)b->data - (uintptr_t)a->data);
  if (gap >= extent(a, 0) || -gap >= extent(b, 0)) return false;
  /* Slices of one buffer interleave. They are apart if they keep to different parts of each of its rows. */
  for (int axis = 0; axis < a->rank; axis++) {
    int64_t pitch = a->stride[axis] * a->item_bytes;
    if (!pitch) continue;
    int64_t start = kf_floormod(gap, pitch);
    if (start >= extent(a, pitch) && start + extent(b, pitch) <= pitch) return false;
  }
  return true;
}

bool kf_check_overlap(kf_call *call) {
  for (int out = 0; out < kf_tables.tensors; out++) {
    const kf_view *output = &call->tensors[out];
    if (!(kf_tables.written >> out & 1) || kf_is_empty(output)) continue;
    if (overlaps_itself(output)) return kf_fail(call, "overlap %d %d", out, out);
    for (int i = 0; i < kf_tables.tensors; i++) {
      const kf_view *other = &call->tensors[i];
      if ((i >= out && kf_tables.written >> i & 1) || kf_is_empty(other)) continue;
      /* Either one's rows may show that they are apart. */
      if (!overlap(output, other) || !overlap(other, output)) continue;
      if (!(kf_tables.out_may_be >> i & 1) || !same(output, other)) return kf_fail(call, "overlap %d %d", out, i);
    }
  }
  return true;
}
