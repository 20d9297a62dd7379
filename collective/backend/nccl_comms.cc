#if SLUICE_WITH_NCCL

#include "collective/backend/nccl_comms.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <future>
#include <iomanip>
#include <optional>
#include <thread>

#include "core/gpu/gpu.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

absl::StatusOr<NcclApi> OpenNccl() {
  const char* path = std::getenv("SLUICE_NCCL_LIBRARY");
  void* library = dlopen(path != nullptr ? path : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return Unimplemented("collectives on GPUs are unsupported without NCCL (", dlerror(),
                         "); install libnccl2, or set SLUICE_NCCL_LIBRARY to its path");
  }
  NcclApi api{};
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
  find(api.version, "ncclGetVersion");
  find(api.error_string, "ncclGetErrorString");
  find(api.last_error, "ncclGetLastError");
  find(api.unique_id, "ncclGetUniqueId");
  find(api.init_rank, "ncclCommInitRankConfig");
  find(api.async_error, "ncclCommGetAsyncError");
  find(api.abort, "ncclCommAbort");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  find(api.all_reduce, "ncclAllReduce");
  find(api.reduce, "ncclReduce");
  find(api.broadcast, "ncclBroadcast");
  find(api.all_gather, "ncclAllGather");
  find(api.reduce_scatter, "ncclReduceScatter");
  if (missing == nullptr) return api;
  return Unimplemented("this NCCL is unsupported: it lacks ", missing, "; install 2.14 or later");
}

const absl::StatusOr<NcclApi>& OpenedNccl() {
  static const auto* const kApi = new absl::StatusOr<NcclApi>(OpenNccl());
  return *kApi;
}

absl::Status CheckNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return Unavailable("NCCL: ", Nccl().error_string(result), ": ", Nccl().last_error(nullptr));
}

bool NcclKeepsGroupsInThreads() {
  int version = 0;
  return Nccl().version(&version) != ncclSuccess || version < NCCL_VERSION(2, 27, 0);
}

// A group is ended also when a call inside it fails.
absl::Status InNcclGroup(const std::vector<int>& devices,
                         const std::function<absl::Status(size_t)>& add) {
  // NCCL returns to the thread's device with cudaSetDevice, which makes a context there.
  const gpu::DeviceGuard guard(devices.front());
  RETURN_IF_ERROR(guard.status());
  RETURN_IF_ERROR(CheckNccl(Nccl().group_start()));
  absl::Status status;
  for (size_t i = 0; i < devices.size() && status.ok(); ++i) status = add(i);
  status.Update(CheckNccl(Nccl().group_end()));
  return status;
}

}  // namespace

absl::Status LoadNccl() { return OpenedNccl().status(); }

absl::Status CheckNcclDoesNotBlock() {
  const char* value = std::getenv("NCCL_COMM_BLOCKING");
  if (value == nullptr || std::strtol(value, nullptr, 0) != 1) return absl::OkStatus();
  return FailedPrecondition(
      "with NCCL_COMM_BLOCKING=1, a call that waits for a lost rank would never end; remove it "
      "from the environment and from nccl.conf");
}

const NcclApi& Nccl() { return *OpenedNccl(); }

absl::StatusOr<NcclId> NewNcclId() {
  ncclUniqueId raw;
  RETURN_IF_ERROR(CheckNccl(Nccl().unique_id(&raw)));
  NcclId id;
  static_assert(sizeof(raw) == sizeof(id.bytes));
  std::memcpy(id.bytes.data(), &raw, sizeof(raw));
  return id;
}

absl::StatusOr<GpuIdentity> IdentifyGpu(int device) {
  cudaDeviceProp properties{};
  RETURN_IF_ERROR(Annotate(gpu::Check(cudaGetDeviceProperties(&properties, device), "look up"),
                           "GPU ", device));
  std::string uuid;
  for (const unsigned char byte : properties.uuid.bytes) {
    uuid += Cat(std::hex, std::setw(2), std::setfill('0'), int{byte});
  }
  return GpuIdentity{properties.name, uuid};
}

absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& done) {
  const Deadline eager = After(absl::Milliseconds(5));
  while (true) {
    ASSIGN_OR_RETURN(const bool finished, done());
    if (finished) return absl::OkStatus();
    if (Clock::now() < eager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

NcclComms::NcclComms(NcclOptions options)
    : options_(std::move(options)), group_thread_(NcclKeepsGroupsInThreads() ? 1 : 0) {}

absl::Status NcclComms::Connect() {
  ncclUniqueId id;
  std::memcpy(&id, options_.id.bytes.data(), sizeof(id));
  const int places = static_cast<int>(options_.devices.size());
  {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckAlive());
    comms_.resize(places);
    ncclComm_t* const comms = comms_.data();
    RETURN_IF_ERROR(RunGroup([&](size_t place) {
      const gpu::DeviceGuard guard(options_.devices[place]);
      RETURN_IF_ERROR(guard.status());
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      return CheckNccl(Nccl().init_rank(comms + place, options_.world * places, id,
                                        options_.rank * places + static_cast<int>(place), &config));
    }));
  }
  // By now NCCL has copied the settings of its nccl.conf into the environment.
  if (options_.world > 1) RETURN_IF_ERROR(CheckNcclDoesNotBlock());
  return PollUntil([this] { return Ready(); });
}

absl::Status NcclComms::Queue(const std::function<ncclResult_t(size_t, ncclComm_t)>& add) {
  // This may wait for a kernel, so it comes before the lock that Abort needs.
  std::optional<gpu::GroupLaunchGuard> launch;
  if (options_.devices.size() > 1) launch.emplace();
  {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckAlive());
    const ncclComm_t* const comms = comms_.data();
    RETURN_IF_ERROR(RunGroup([&](size_t place) { return CheckNccl(add(place, comms[place])); }));
  }
  return PollUntil([this] { return Ready(); });
}

absl::StatusOr<bool> NcclComms::Ready() {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckAlive());
  bool ready = true;
  for (ncclComm_t comm : comms_) {
    ncclResult_t state = ncclSuccess;
    RETURN_IF_ERROR(CheckNccl(Nccl().async_error(comm, &state)));
    RETURN_IF_ERROR(CheckNccl(state));
    ready = ready && state == ncclSuccess;
  }
  return ready;
}

void NcclComms::Abort() {
  const MutexLock lock(mutex_);
  aborted_ = true;
  // One GPU's abort can wait for another's kernel, so they all start together.
  std::vector<std::thread> threads;
  const std::vector<ncclComm_t> comms = std::exchange(comms_, {});
  for (size_t place = 0; place < comms.size(); ++place) {
    if (comms[place] == nullptr) continue;
    threads.emplace_back([comm = comms[place], device = options_.devices[place]] {
      const gpu::DeviceGuard guard(device);
      Nccl().abort(comm);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

absl::StatusOr<ncclComm_t> NcclComms::comm(int place) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckAlive());
  if (place < 0 || place >= comms_.size()) {
    return InvalidArgument("place ", place, " is outside the ", comms_.size(), " of this rank");
  }
  return comms_[place];
}

absl::Status NcclComms::RunGroup(const std::function<absl::Status(size_t)>& add) {
  if (group_thread_.size() == 0) return InNcclGroup(options_.devices, add);
  auto result = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> done = result->get_future();
  group_thread_.Submit(
      [this, result, &add] { result->set_value(InNcclGroup(options_.devices, add)); });
  return done.get();
}

absl::Status NcclComms::CheckAlive() const {
  return aborted_ ? Aborted("the NCCL communicator was aborted") : absl::OkStatus();
}

}  // namespace sluice::collective

#endif  // SLUICE_WITH_NCCL
