#if SLUICE_WITH_NCCL

#include "collective/backend/nccl_backend.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <thread>
#include <utility>

#include "collective/backend/divide.h"
#include "collective/backend/nccl_comms.h"
#include "collective/failure/watchdog.h"
#include "core/gpu/gpu.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

ncclDataType_t NcclType(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    default:
      return ncclUint8;
  }
}

ncclRedOp_t NcclOp(Reduction reduction) {
  if (reduction.op == ReduceOp::kMin) return ncclMin;
  if (reduction.op == ReduceOp::kMax || reduction.dtype == DType::kBool) return ncclMax;
  return reduction.op == ReduceOp::kMean ? ncclAvg : ncclSum;
}

// NCCL does not notice ranks that make different calls. So an operation counts as finished only
// once its kernels have ended, and the failure detector, which compares the calls meanwhile, has
// found that the ranks agree.
class NcclBackend final : public Backend {
 public:
  NcclBackend(NcclOptions options, std::shared_ptr<NcclComms> comms, Watchdog& watchdog)
      : options_(std::move(options)),
        comms_(std::move(comms)),
        watchdog_(watchdog),
        poller_([this] { PollInBackground(); }) {}

  ~NcclBackend() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      changed_.NotifyAll();
    }
    comms_->Abort();
    poller_.join();
  }

  absl::Status CheckReduces(DType dtype) const override {
    if (dtype != DType::kInt16) return absl::OkStatus();
    return Unimplemented("reducing int16 is unsupported by NCCL; use int32");
  }

  absl::Status AllReduce(const Operation& operation, Reduction reduction) override {
    return ReduceWith(Nccl().all_reduce, operation, reduction);
  }

  absl::Status ReduceScatter(const Operation& operation, Reduction reduction) override {
    return ReduceWith(Nccl().reduce_scatter, operation, reduction);
  }

  absl::Status Reduce(const Operation& operation, Reduction reduction) override {
    return LaunchReduction(
        operation, reduction, [&](const Operand& operand, ncclComm_t comm, ncclRedOp_t op) {
          return Nccl().reduce(operand.in.data(), operand.out.data(),
                               operand.in.size() / SizeOf(reduction.dtype),
                               NcclType(reduction.dtype), op, 0, comm, operand.stream);
        });
  }

  absl::Status Broadcast(const Operation& operation, int root) override {
    return Launch(operation, [&](const Operand& operand, ncclComm_t comm) {
      return Nccl().broadcast(operand.in.data(), operand.out.data(), operand.in.size(), ncclUint8,
                              root, comm, operand.stream);
    });
  }

  // NCCL's allgather needs parts of equal size. Unequal parts travel as one broadcast each, in one
  // group.
  absl::Status AllGather(const Operation& operation, const std::vector<size_t>& sizes) override {
    const bool equal = std::count(sizes.begin(), sizes.end(), sizes[0]) == sizes.size();
    return Launch(operation, [&](const Operand& operand, ncclComm_t comm) {
      if (equal) {
        return Nccl().all_gather(operand.in.data(), operand.out.data(), sizes[0], ncclUint8, comm,
                                 operand.stream);
      }
      ncclResult_t result = ncclSuccess;
      std::byte* to = operand.out.data();
      for (int root = 0; root < sizes.size() && Accepted(result); to += sizes[root++]) {
        if (sizes[root] == 0) continue;
        result = Nccl().broadcast(operand.in.size() == 0 ? to : operand.in.data(), to, sizes[root],
                                  ncclUint8, root, comm, operand.stream);
      }
      return result;
    });
  }

  absl::Status Wait() override { return WaitForRoom(0); }

  void EndCall(uint64_t call, Watchdog& /*watchdog*/) override {
    const MutexLock lock(mutex_);
    ended_ = call;
    ReportProgress();
  }

  absl::StatusOr<ncclComm*> nccl_comm(int place) const override { return comms_->comm(place); }

 private:
  // When this many operations are queued, a new one waits for the oldest to finish.
  static constexpr size_t kMaxQueued = 1024;

  // An operation that has been queued on the streams, with an event that marks its end on each.
  struct QueuedOperation {
    Operation operation;  // Keeps the buffers alive.
    std::vector<gpu::Event> ends;
  };

  static bool Accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

  absl::Status ReduceWith(decltype(&ncclAllReduce) collective, const Operation& operation,
                          Reduction reduction) {
    return LaunchReduction(operation, reduction,
                           [&](const Operand& operand, ncclComm_t comm, ncclRedOp_t op) {
                             return collective(operand.in.data(), operand.out.data(),
                                               operand.out.size() / SizeOf(reduction.dtype),
                                               NcclType(reduction.dtype), op, comm, operand.stream);
                           });
  }

  // NCCL's mean multiplies each term by 1 / replicas in the terms' own type. In bfloat16 a third is
  // 0.2% too large, and so is every result. Unless the factor is exact, this sums and then divides.
  // float16 keeps NCCL's mean, because its factor is closer, and its sum could overflow.
  absl::Status LaunchReduction(
      const Operation& operation, Reduction reduction,
      const std::function<ncclResult_t(const Operand&, ncclComm_t, ncclRedOp_t)>& add) {
    const size_t replicas = options_.world * options_.devices.size();
    const bool divide = reduction.op == ReduceOp::kMean && reduction.dtype == DType::kBFloat16 &&
                        !std::has_single_bit(replicas);
    const ncclRedOp_t op = divide ? ncclSum : NcclOp(reduction);
    const auto finish = [&](const Operand& operand) {
      if (!divide) return absl::OkStatus();
      const gpu::DeviceGuard guard(operand.out.place().device);
      RETURN_IF_ERROR(guard.status());
      const size_t count = operand.out.size() / SizeOf(reduction.dtype);
      return gpu::Check(LaunchDivideBFloat16(operand.out.data(), count, replicas, operand.stream),
                        "divide a sum");
    };
    return Launch(
        operation, [&](const Operand& operand, ncclComm_t comm) { return add(operand, comm, op); },
        finish);
  }

  // `add` makes the NCCL call for one place. `finish` may then queue more work behind it.
  absl::Status Launch(const Operation& operation,
                      const std::function<ncclResult_t(const Operand&, ncclComm_t)>& add,
                      const std::function<absl::Status(const Operand&)>& finish = nullptr) {
    RETURN_IF_ERROR(WaitForRoom(kMaxQueued - 1));
    ASSIGN_OR_RETURN(QueuedOperation queued, NewQueuedOperation(operation));
    absl::Status status = comms_->Queue(
        [&](size_t place, ncclComm_t comm) { return add(operation.operands[place], comm); });
    for (size_t place = 0; place < queued.ends.size() && status.ok(); ++place) {
      if (finish) status = finish(operation.operands[place]);
      status.Update(queued.ends[place].Record(operation.operands[place].stream));
    }
    if (!status.ok()) return Fail(operation.call, status);
    const MutexLock lock(mutex_);
    queue_.push_back(std::move(queued));
    if (idle_) changed_.NotifyAll();
    return absl::OkStatus();
  }

  absl::StatusOr<QueuedOperation> NewQueuedOperation(const Operation& operation) {
    const size_t places = options_.devices.size();
    QueuedOperation queued{operation};
    if (!spare_events_.empty()) {
      queued.ends = std::move(spare_events_.back());
      spare_events_.pop_back();
    }
    while (queued.ends.size() < places) {
      ASSIGN_OR_RETURN(gpu::Event event, gpu::Event::Create(options_.devices[queued.ends.size()]));
      queued.ends.push_back(std::move(event));
    }
    return queued;
  }

  // Waits until at most `limit` operations are left. The buffers of the others are released here,
  // on the caller's thread, because freeing GPU memory waits for the whole device.
  absl::Status WaitForRoom(size_t limit) {
    uint64_t oldest = 0;
    std::vector<QueuedOperation> finished;
    const absl::Status status = PollUntil([&]() -> absl::StatusOr<bool> {
      const MutexLock lock(mutex_);
      const absl::Status health = CollectFinished();
      for (QueuedOperation& queued : std::exchange(finished_, {}))
        finished.push_back(std::move(queued));
      oldest = queue_.empty() ? 0 : queue_.front().operation.call;
      RETURN_IF_ERROR(health);
      return queue_.size() <= limit;
    });
    if (!status.ok()) return Fail(oldest, status);
    for (QueuedOperation& queued : finished) spare_events_.push_back(std::move(queued.ends));
    return absl::OkStatus();
  }

  // Fails the ring and aborts NCCL, so that the kernels have stopped by the time the user sees the
  // error.
  absl::Status Fail(uint64_t call, const absl::Status& error) {
    absl::Status status = watchdog_.Fail(call, error);
    comms_->Abort();
    return status;
  }

  // Moves the finished operations to `finished_`.
  absl::Status CollectFinished() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (!queue_.empty()) {
      const QueuedOperation& queued = queue_.front();
      bool done = true;
      for (const gpu::Event& end : queued.ends) {
        ASSIGN_OR_RETURN(const bool reached, end.Reached());
        done = done && reached;
      }
      // Aborted kernels reach their events too. So NCCL's state is read after the events, or an
      // aborted operation could count as finished.
      RETURN_IF_ERROR(comms_->Ready().status());
      if (!done || (options_.world > 1 && !watchdog_.Agreed(queued.operation.call))) break;
      finished_.push_back(std::move(queue_.front()));
      queue_.pop_front();
      ReportProgress();
    }
    return absl::OkStatus();
  }

  void ReportProgress() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    watchdog_.Finish(queue_.empty() ? ended_ : std::min(ended_, queue_.front().operation.call - 1));
  }

  // Runs on its own thread. It reports finished operations to the watchdog while the user's thread
  // is busy elsewhere, so that their deadlines do not pass.
  void PollInBackground() {
    const MutexLock lock(mutex_);
    while (!stopping_) {
      if (const absl::Status status = CollectFinished(); !status.ok()) {
        return watchdog_.Report(queue_.front().operation.call, status);
      }
      idle_ = queue_.empty();
      if (idle_) changed_.Wait(mutex_);
      idle_ = false;
      if (!stopping_) changed_.WaitUntil(mutex_, After(absl::Milliseconds(10)));
    }
  }

  const NcclOptions options_;
  const std::shared_ptr<NcclComms> comms_;
  Watchdog& watchdog_;

  // Events of finished operations, kept for reuse. Only the user's thread touches them.
  std::vector<std::vector<gpu::Event>> spare_events_;

  Mutex mutex_;
  CondVar changed_;
  std::deque<QueuedOperation> queue_ ABSL_GUARDED_BY(mutex_);
  std::vector<QueuedOperation> finished_ ABSL_GUARDED_BY(mutex_);
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  bool idle_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread poller_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> NewNcclBackend(const NcclOptions& options,
                                                        Watchdog& watchdog) {
  auto comms = std::make_shared<NcclComms>(options);
  watchdog.OnFailure([comms] { comms->Abort(); });
  RETURN_IF_ERROR(comms->Connect());
  return std::make_unique<NcclBackend>(options, std::move(comms), watchdog);
}

}  // namespace sluice::collective

#endif  // SLUICE_WITH_NCCL
