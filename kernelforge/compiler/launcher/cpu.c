/* The cpu target: kernels are functions of this library, so there is nothing to open or load. */
#include "kf.h"

bool kf_open_device(kf_call *call) {
  call->multiprocessors = 1;
  call->shared_limit = 0;
  return true;
}

bool kf_preload(kf_call *call) { return true; }

bool kf_load(kf_call *call) { return true; }

bool kf_run(kf_call *call) { return kf_tables.kernels[call->kernel].run(call); }
