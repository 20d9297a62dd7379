#if SLUICE_WITH_CUDA

#include "core/gpu/driver.h"

#include <dlfcn.h>

#include "core/status.h"

namespace sluice::gpu {
namespace {

absl::StatusOr<Driver> OpenDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  Driver driver{};
  if (library != nullptr && find(driver.get_context, "cuCtxGetCurrent") &&
      find(driver.set_context, "cuCtxSetCurrent") && find(driver.get_device, "cuDeviceGet") &&
      find(driver.get_context_state, "cuDevicePrimaryCtxGetState")) {
    return driver;
  }
  return FailedPrecondition("no usable GPU (", dlerror(), "); install NVIDIA's driver");
}

}  // namespace

const absl::StatusOr<Driver>& LoadDriver() {
  static const auto* const kDriver = new absl::StatusOr<Driver>(OpenDriver());
  return *kDriver;
}

}  // namespace sluice::gpu

#endif  // SLUICE_WITH_CUDA
