#pragma once

#include <cuda.h>

#include "absl/status/statusor.h"

namespace sluice::gpu {

// The functions of the CUDA driver that deal with contexts. Unlike the runtime's, they can tell a
// thread with no context from one that uses GPU 0, and none of them makes a context.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context;
  decltype(&cuCtxSetCurrent) set_context;
  decltype(&cuDeviceGet) get_device;
  decltype(&cuDevicePrimaryCtxGetState) get_context_state;
};

// Opens the driver, once. Its functions work after any call of the runtime has succeeded.
const absl::StatusOr<Driver>& LoadDriver();

}  // namespace sluice::gpu
