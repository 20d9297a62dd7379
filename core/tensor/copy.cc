#include "core/tensor/copy.h"

#include <cstring>

#include "core/gpu/gpu.h"
#include "core/status.h"

namespace sluice {
namespace {

// Returns the GPU that takes part in a copy, or -1 if both buffers are in host memory.
int DeviceOfCopy(const Buffer& to, const Buffer& from) {
  if (from.place().is_cuda()) return from.place().device;
  return to.place().is_cuda() ? to.place().device : -1;
}

}  // namespace

absl::Status CopyBytes(const Buffer& to, const Buffer& from, Stream stream) {
  if (from.size() == 0) return absl::OkStatus();
  const int device = DeviceOfCopy(to, from);
  if (device < 0) {
    std::memcpy(to.data(), from.data(), from.size());
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(gpu::CopyAsync(device, to.data(), from.data(), from.size(), stream));
  return gpu::Synchronize(device, stream);
}

absl::Status CopySettledBytes(const Buffer& to, const Buffer& from) {
  Stream stream = nullptr;
  if (const int device = DeviceOfCopy(to, from); device >= 0 && from.size() > 0) {
    ASSIGN_OR_RETURN(stream, gpu::ThreadStream(device));
  }
  return CopyBytes(to, from, stream);
}

absl::StatusOr<Buffer> StageOnHost(const Buffer& buffer, std::optional<Stream> stream) {
  if (!buffer.place().is_cuda()) return buffer;
  ASSIGN_OR_RETURN(Buffer staged, Buffer::Allocate(buffer.size(), Place::Pinned()));
  RETURN_IF_ERROR(stream ? CopyBytes(staged, buffer, *stream) : CopySettledBytes(staged, buffer));
  return staged;
}

absl::StatusOr<LoDTensor> ToHost(const LoDTensor& tensor, HostCopy copy) {
  if (!tensor.place().is_cuda()) return tensor;
  if (copy == HostCopy::kAfterDefaultStream) return tensor.CopyTo(Place::Host());
  ASSIGN_OR_RETURN(Stream stream, gpu::ThreadStream(tensor.place().device));
  return tensor.CopyTo(Place::Pinned(), stream);
}

}  // namespace sluice
