#pragma once

#include <nccl.h>

#include <functional>
#include <vector>

#include "collective/backend/nccl_backend.h"
#include "core/thread/mutex.h"
#include "core/thread/thread_pool.h"

namespace sluice::collective {

struct NcclApi {
  decltype(&ncclGetVersion) version;
  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;
  decltype(&ncclGetUniqueId) unique_id;
  decltype(&ncclCommInitRankConfig) init_rank;
  decltype(&ncclCommGetAsyncError) async_error;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclReduce) reduce;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
};

// Requires that LoadNccl has succeeded.
const NcclApi& Nccl();

// Calls `done` until it returns true or an error: without pause at first, then every 0.1 ms.
absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& done);

// One ncclComm_t for each of this process's GPUs. They are non-blocking, so no thread waits inside
// NCCL, and another may abort them at any time. Thread-safe.
class NcclComms {
 public:
  explicit NcclComms(NcclOptions options);
  ~NcclComms() { Abort(); }

  absl::Status Connect();

  // Runs `add` for each communicator inside one group, and waits until the work is on the streams.
  absl::Status Queue(const std::function<ncclResult_t(size_t place, ncclComm_t comm)>& add);

  // Returns whether NCCL has nothing left to queue, or the error that it has met.
  absl::StatusOr<bool> Ready();

  // Stops the kernels and frees the communicators.
  void Abort();

  absl::StatusOr<ncclComm_t> comm(int place);

 private:
  // Runs `add` for each place inside one NCCL group, on `group_thread_` if there is one.
  absl::Status RunGroup(const std::function<absl::Status(size_t place)>& add)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckAlive() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const NcclOptions options_;
  // Older releases of NCCL keep a group's state in the storage of the thread that ended it, and go
  // back to it in the communicator's later calls. The callers' threads may be gone by then, so with
  // those releases this has one thread, which outlives the communicators. Otherwise it has none.
  ThreadPool group_thread_;

  Mutex mutex_;
  std::vector<ncclComm_t> comms_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice::collective
