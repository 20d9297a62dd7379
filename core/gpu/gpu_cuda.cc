#if SLUICE_WITH_CUDA

#include <cuda_runtime_api.h>

#include <map>

#include "core/gpu/driver.h"
#include "core/gpu/gpu.h"
#include "core/gpu/launch_gate.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

int GpuCount() {
  int count = 0;
  return gpu::Check(cudaGetDeviceCount(&count), "count GPUs").ok() ? count : 0;
}

namespace gpu {
namespace {

// Requires that LoadDriver has succeeded.
CUcontext CurrentContext() {
  CUcontext context = nullptr;
  return LoadDriver()->get_context(&context) == CUDA_SUCCESS ? context : nullptr;
}

// Returns the thread's GPU if it has a context, or else the first on which the process has one, or
// else 0.
int DeviceInUse() {
  int current = 0;
  if (!Check(cudaGetDevice(&current), "select a GPU").ok() || !LoadDriver().ok()) return 0;
  if (CurrentContext() != nullptr) return current;
  const Driver& driver = *LoadDriver();
  CUdevice handle = 0;
  for (int device = 0; driver.get_device(&handle, device) == CUDA_SUCCESS; ++device) {
    unsigned flags = 0;
    int active = 0;
    if (driver.get_context_state(handle, &flags, &active) == CUDA_SUCCESS && active) return device;
  }
  return 0;
}

// Runs `call`, which returns a cudaError_t, with `device` current. In CUDA's default capture mode,
// a call such as cudaEventQuery fails while any thread captures a graph, and spoils that capture.
template <typename Call>
absl::Status OnDevice(int device, const char* what, const Call& call) {
  const DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  RETURN_IF_ERROR(Check(cudaThreadExchangeStreamCaptureMode(&mode), what));
  absl::Status status = Check(call(), what);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

// Does what OnDevice does, for a call that allocates, frees or pins memory.
template <typename Call>
absl::Status ChangeMemory(int device, const char* what, const Call& call) {
  LaunchGate::Get().BeginMemoryCall();
  absl::Status status = OnDevice(device, what, call);
  LaunchGate::Get().EndMemoryCall();
  return status;
}

}  // namespace

absl::Status Check(int cuda_error, const char* what) {
  const auto error = static_cast<cudaError_t>(cuda_error);
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears it, so that the caller's next kernel launch is not blamed.
  if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver) {
    return FailedPrecondition(what, ": no usable GPU (", cudaGetErrorString(error), ")");
  }
  if (error == cudaErrorUnsupportedPtxVersion || error == cudaErrorNoKernelImageForDevice) {
    return FailedPrecondition(what, ": ", cudaGetErrorString(error),
                              "; update the driver, or build with this GPU in "
                              "CMAKE_CUDA_ARCHITECTURES");
  }
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          Cat(what, ": ", cudaGetErrorString(error))};
}

DeviceGuard::DeviceGuard(int device) {
  int current = 0;
  status_ = Check(cudaGetDevice(&current), "select a GPU");
  if (status_.ok()) status_ = LoadDriver().status();
  if (!status_.ok()) return;
  previous_ = CurrentContext();
  if (previous_ != nullptr && current == device) return;
  status_ = Annotate(Check(cudaSetDevice(device), "select"), "GPU ", device);
  switched_ = status_.ok();
}

// Going back with cudaSetDevice would make a context on GPU 0 for a thread that had none.
DeviceGuard::~DeviceGuard() {
  if (switched_) LoadDriver()->set_context(previous_);
}

GroupLaunchGuard::GroupLaunchGuard() { LaunchGate::Get().BeginLaunch(); }

GroupLaunchGuard::~GroupLaunchGuard() { LaunchGate::Get().EndLaunch(); }

absl::StatusOr<void*> Allocate(int device, size_t size) {
  void* data = nullptr;
  const absl::Status status =
      ChangeMemory(device, "allocate", [&] { return cudaMalloc(&data, size); });
  if (!status.ok()) return Annotate(status, FormatBytes(size), " on GPU ", device);
  return data;
}

void Free(int device, void* data) {
  ChangeMemory(device, "free", [&] { return cudaFree(data); }).IgnoreError();
}

absl::StatusOr<void*> AllocatePinned(size_t size) {
  void* data = nullptr;
  RETURN_IF_ERROR(ChangeMemory(DeviceInUse(), "pin host memory",
                               [&] { return cudaHostAlloc(&data, size, cudaHostAllocPortable); }));
  return data;
}

void FreePinned(void* data) {
  ChangeMemory(DeviceInUse(), "free", [&] { return cudaFreeHost(data); }).IgnoreError();
}

absl::StatusOr<std::shared_ptr<void>> Pin(void* data, size_t size) {
  const int device = DeviceInUse();
  RETURN_IF_ERROR(ChangeMemory(device, "pin memory", [&] {
    return cudaHostRegister(data, size, cudaHostRegisterPortable);
  }));
  return std::shared_ptr<void>(data, [device](void* pinned) {
    ChangeMemory(device, "unpin", [&] { return cudaHostUnregister(pinned); }).IgnoreError();
  });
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

absl::StatusOr<bool> IsCapturing(int device, Stream stream) {
  bool capturing = false;
  RETURN_IF_ERROR(OnDevice(device, "look at a stream", [&] {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t error = cudaStreamIsCapturing(stream, &capture);
    // The default stream answers with this error while a stream that it waits for is captured.
    const bool implicit = error == cudaErrorStreamCaptureImplicit;
    if (implicit) cudaGetLastError();
    capturing = implicit || capture != cudaStreamCaptureStatusNone;
    return implicit ? cudaSuccess : error;
  }));
  return capturing;
}

absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(int device) {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(OnDevice(device, "create a stream", [&] {
    return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  }));
  return std::shared_ptr<CUstream_st>(stream, [device](cudaStream_t owned) {
    OnDevice(device, "destroy a stream", [&] { return cudaStreamDestroy(owned); }).IgnoreError();
  });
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
  event.event_.reset(raw, [device](cudaEvent_t owned) {
    OnDevice(device, "destroy an event", [&] { return cudaEventDestroy(owned); }).IgnoreError();
  });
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
  bool reached = false;
  RETURN_IF_ERROR(OnDevice(device_, "query an event", [&] {
    const cudaError_t error = cudaEventQuery(event_.get());
    reached = error == cudaSuccess;
    return error == cudaErrorNotReady ? cudaSuccess : error;
  }));
  return reached;
}

absl::Status Event::Wait() const {
  return OnDevice(device_, "wait for an event", [&] { return cudaEventSynchronize(event_.get()); });
}

}  // namespace gpu
}  // namespace sluice

#endif  // SLUICE_WITH_CUDA
