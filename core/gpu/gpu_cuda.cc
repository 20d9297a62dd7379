#if SLUICE_WITH_CUDA

#include <cuda_runtime_api.h>

#include <map>

#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

int GpuCount() {
  int count = 0;
  return gpu::Check(cudaGetDeviceCount(&count), "count GPUs").ok() ? count : 0;
}

namespace gpu {

absl::Status Check(int cuda_error, const char* what) {
  const auto error = static_cast<cudaError_t>(cuda_error);
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears it, so that the caller's next kernel launch is not blamed.
  if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver) {
    return FailedPrecondition(what, ": no usable GPU (", cudaGetErrorString(error), ")");
  }
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          Cat(what, ": ", cudaGetErrorString(error))};
}

DeviceGuard::DeviceGuard(int device) {
  int current = 0;
  status_ = Check(cudaGetDevice(&current), "select a GPU");
  if (!status_.ok() || current == device) return;
  status_ = Annotate(Check(cudaSetDevice(device), "select"), "GPU ", device);
  if (status_.ok()) previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

namespace {

template <typename Call>
absl::Status OnDevice(int device, const char* what, const Call& call) {
  const DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  return Check(call(), what);
}

}  // namespace

absl::StatusOr<void*> Allocate(int device, size_t size) {
  void* data = nullptr;
  const absl::Status status = OnDevice(device, "allocate", [&] { return cudaMalloc(&data, size); });
  if (!status.ok()) return Annotate(status, FormatBytes(size), " on GPU ", device);
  return data;
}

void Free(int device, void* data) {
  OnDevice(device, "free", [&] { return cudaFree(data); }).IgnoreError();
}

absl::StatusOr<void*> AllocatePinned(size_t size) {
  void* data = nullptr;
  RETURN_IF_ERROR(Check(cudaHostAlloc(&data, size, cudaHostAllocPortable), "pin host memory"));
  return data;
}

void FreePinned(void* data) { cudaFreeHost(data); }

absl::StatusOr<std::shared_ptr<void>> Pin(void* data, size_t size) {
  RETURN_IF_ERROR(Check(cudaHostRegister(data, size, cudaHostRegisterPortable), "pin memory"));
  return std::shared_ptr<void>(data, cudaHostUnregister);
}

absl::Status CopyAsync(int device, void* to, const void* from, size_t size, Stream stream) {
  return OnDevice(device, "copy to or from the GPU",
                  [&] { return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream); });
}

absl::Status ZeroAsync(int device, void* data, size_t size, Stream stream) {
  return OnDevice(device, "clear GPU memory",
                  [&] { return cudaMemsetAsync(data, 0, size, stream); });
}

absl::Status Synchronize(int device, Stream stream) {
  return OnDevice(device, "wait for a stream", [&] { return cudaStreamSynchronize(stream); });
}

absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(int device) {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(OnDevice(device, "create a stream", [&] {
    return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  }));
  return std::shared_ptr<CUstream_st>(stream, cudaStreamDestroy);
}

absl::StatusOr<Stream> ThreadStream(int device) {
  thread_local std::map<int, std::shared_ptr<CUstream_st>> streams;
  std::shared_ptr<CUstream_st>& stream = streams[device];
  if (stream == nullptr) {
    ASSIGN_OR_RETURN(stream, NewStream(device));
  }
  return stream.get();
}

absl::StatusOr<Event> Event::Create(int device) {
  cudaEvent_t raw = nullptr;
  RETURN_IF_ERROR(OnDevice(device, "create an event",
                           [&] { return cudaEventCreateWithFlags(&raw, cudaEventDisableTiming); }));
  Event event;
  event.device_ = device;
  event.event_.reset(raw, cudaEventDestroy);
  return event;
}

absl::Status Event::Record(Stream stream) const {
  return OnDevice(device_, "record an event",
                  [&] { return cudaEventRecord(event_.get(), stream); });
}

absl::Status Event::Block(Stream stream) const {
  return OnDevice(device_, "order two streams",
                  [&] { return cudaStreamWaitEvent(stream, event_.get(), 0); });
}

absl::StatusOr<bool> Event::Reached() const {
  const cudaError_t error = cudaEventQuery(event_.get());
  if (error == cudaErrorNotReady) return false;
  RETURN_IF_ERROR(Check(error, "query an event"));
  return true;
}

absl::Status Event::Wait() const {
  return Check(cudaEventSynchronize(event_.get()), "wait for an event");
}

}  // namespace gpu
}  // namespace sluice

#endif  // SLUICE_WITH_CUDA
