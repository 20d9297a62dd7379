#if !SLUICE_WITH_CUDA

#include "core/gpu/gpu.h"
#include "core/status.h"

namespace sluice {

int GpuCount() { return 0; }

namespace gpu {
namespace {

absl::Status NoCuda() {
  return Unimplemented("GPU memory is unsupported: Sluice was built without CUDA");
}

}  // namespace

DeviceGuard::DeviceGuard(int) : status_(NoCuda()) {}
DeviceGuard::~DeviceGuard() = default;

GroupLaunchGuard::GroupLaunchGuard() = default;
GroupLaunchGuard::~GroupLaunchGuard() = default;

absl::Status Check(int, const char*) { return NoCuda(); }
absl::StatusOr<void*> Allocate(int, size_t) { return NoCuda(); }
void Free(int, void*) {}
absl::StatusOr<void*> AllocatePinned(size_t) { return NoCuda(); }
void FreePinned(void*) {}
absl::StatusOr<std::shared_ptr<void>> Pin(void*, size_t) { return NoCuda(); }
absl::Status CopyAsync(int, void*, const void*, size_t, Stream) { return NoCuda(); }
absl::Status ZeroAsync(int, void*, size_t, Stream) { return NoCuda(); }
absl::Status Synchronize(int, Stream) { return NoCuda(); }
absl::StatusOr<bool> IsCapturing(int, Stream) { return NoCuda(); }
absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(int) { return NoCuda(); }
absl::StatusOr<Stream> ThreadStream(int) { return NoCuda(); }

absl::StatusOr<Event> Event::Create(int) { return NoCuda(); }
absl::Status Event::Record(Stream) const { return NoCuda(); }
absl::Status Event::Block(Stream) const { return NoCuda(); }
absl::StatusOr<bool> Event::Reached() const { return NoCuda(); }
absl::Status Event::Wait() const { return NoCuda(); }

}  // namespace gpu
}  // namespace sluice

#endif  // !SLUICE_WITH_CUDA
