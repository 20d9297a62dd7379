#if SLUICE_WITH_NCCL

#include "tests/fake_gpu/fake_gpus.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>
#include <utility>

struct CUctx_st {
  int device;
};
struct CUstream_st {};
struct CUevent_st {};

struct ncclComm {
  int device;
  // Expires with the thread that ended this communicator's last group.
  std::weak_ptr<int> group_storage;
};

namespace sluice::test {

FakeGpus& FakeGpus::Get() {
  static auto* const kGpus = new FakeGpus;
  return *kGpus;
}

void FakeGpus::Reset() {
  cuCtxSetCurrent(nullptr);
  const MutexLock lock(mutex);
  contexts.clear();
  faults.clear();
  event_queries = 0;
  nccl_version = NCCL_VERSION(2, 28, 0);
  busy = false;
  captured_stream = nullptr;
  between_launches = nullptr;
}

namespace fake {
namespace {

constexpr int kDevices = 2;
std::array<CUctx_st, kDevices> primary_contexts = {{{0}, {1}}};
std::atomic<bool> half_launched = false;

struct QueuedSum {
  const float* in;
  float* out;
  size_t count;
};

thread_local CUcontext current_context = nullptr;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local std::vector<ncclComm_t> group_comms;
thread_local std::vector<QueuedSum> group_sums;

int CurrentDevice() { return current_context != nullptr ? current_context->device : 0; }

cudaError_t NeedContext() { return cudaSetDevice(CurrentDevice()); }

void AddFault(const char* fault) {
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  gpus.faults.emplace_back(fault);
}

cudaError_t UnsafeInCapture() {
  NeedContext();
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  if (gpus.captured_stream == nullptr || capture_mode != cudaStreamCaptureModeGlobal) {
    return cudaSuccess;
  }
  gpus.faults.emplace_back("a call spoiled the capture");
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t ChangeMappings() {
  if (half_launched) AddFault("a memory call met a group that had started on one GPU only");
  return UnsafeInCapture();
}

cudaError_t Allocate(void** data, size_t size) {
  const cudaError_t error = ChangeMappings();
  if (error == cudaSuccess) *data = std::malloc(size);
  return error;
}

cudaError_t Release(void* data) {
  std::free(data);
  return ChangeMappings();
}

void ReadGroupStorage(ncclComm_t comm) {
  int version = 0;
  ncclGetVersion(&version);
  if (version < NCCL_VERSION(2, 26, 0) && comm->group_storage.expired()) {
    AddFault("NCCL read the storage of a thread that had ended");
  }
}

void RunSums(const std::vector<QueuedSum>& sums) {
  FakeGpus& gpus = FakeGpus::Get();
  std::function<void()> between_launches;
  {
    const MutexLock lock(gpus.mutex);
    between_launches = gpus.between_launches;
  }
  half_launched = sums.size() > 1;
  if (half_launched && between_launches) between_launches();
  half_launched = false;
  std::vector<float> total(sums.front().count);
  for (const QueuedSum& sum : sums) {
    std::transform(total.begin(), total.end(), sum.in, total.begin(), std::plus());
  }
  for (const QueuedSum& sum : sums) std::copy(total.begin(), total.end(), sum.out);
}

}  // namespace
}  // namespace fake
}  // namespace sluice::test

namespace fake = sluice::test::fake;
using sluice::MutexLock;
using sluice::test::FakeGpus;

extern "C" {

void* __real_dlopen(const char* name, int flags);

// This program itself has the functions of the driver and of NCCL.
void* __wrap_dlopen(const char* name, int flags) {
  const std::string_view file = name != nullptr ? name : "";
  return __real_dlopen(file == "libcuda.so.1" || file == "libnccl.so.2" ? nullptr : name, flags);
}

// The driver.

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = fake::current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  fake::current_context = context;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < fake::kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  *active = gpus.contexts.contains(device);
  return CUDA_SUCCESS;
}

// The runtime.

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = fake::kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "Fake"};
  properties->uuid.bytes[0] = static_cast<char>(device);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = fake::CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= fake::kDevices) return cudaErrorInvalidDevice;
  fake::current_context = &fake::primary_contexts[device];
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  gpus.contexts.insert(device);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, fake::capture_mode);
  return fake::NeedContext();
}

cudaError_t cudaMalloc(void** data, size_t size) { return fake::Allocate(data, size); }
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) { return fake::Allocate(data, size); }
cudaError_t cudaFree(void* data) { return fake::Release(data); }
cudaError_t cudaFreeHost(void* data) { return fake::Release(data); }
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return fake::ChangeMappings(); }
cudaError_t cudaHostUnregister(void*) { return fake::ChangeMappings(); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, size);
  return fake::NeedContext();
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t) {
  std::memset(data, value, size);
  return fake::NeedContext();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return fake::NeedContext();
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return fake::NeedContext();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  fake::NeedContext();
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  const bool captured = stream != nullptr && stream == gpus.captured_stream;
  *status = captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return fake::UnsafeInCapture(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return fake::NeedContext(); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return fake::NeedContext();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return fake::NeedContext();
}

cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return fake::NeedContext(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return fake::UnsafeInCapture(); }

cudaError_t cudaEventQuery(cudaEvent_t) {
  const cudaError_t error = fake::UnsafeInCapture();
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  ++gpus.event_queries;
  return error == cudaSuccess && gpus.busy ? cudaErrorNotReady : error;
}

// NCCL, for the GPUs of one process. Its only collective is the sum of float32.

ncclResult_t ncclGetVersion(int* version) {
  FakeGpus& gpus = FakeGpus::Get();
  const MutexLock lock(gpus.mutex);
  *version = gpus.nccl_version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "the fake cannot do that"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int, ncclUniqueId, int, ncclConfig_t*) {
  *comm = fake::group_comms.emplace_back(new ncclComm{fake::CurrentDevice()});
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* state) {
  *state = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owned(comm);
  fake::ReadGroupStorage(comm);
  const int before = fake::CurrentDevice();
  cudaSetDevice(comm->device);
  cudaSetDevice(before);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  thread_local const auto storage = std::make_shared<int>();
  const int before = fake::CurrentDevice();
  for (ncclComm_t comm : std::exchange(fake::group_comms, {})) {
    cudaSetDevice(comm->device);
    comm->group_storage = storage;
  }
  if (!fake::group_sums.empty()) fake::RunSums(std::exchange(fake::group_sums, {}));
  cudaSetDevice(before);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  if (type != ncclFloat32 || op != ncclSum) return ncclInvalidUsage;
  fake::ReadGroupStorage(comm);
  fake::group_comms.push_back(comm);
  fake::group_sums.push_back({static_cast<const float*>(in), static_cast<float*>(out), count});
  return ncclSuccess;
}

ncclResult_t ncclReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t,
                        cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t,
                           cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                               cudaStream_t) {
  return ncclInvalidUsage;
}

}  // extern "C"

#endif  // SLUICE_WITH_NCCL
