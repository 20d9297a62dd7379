#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "core/thread/timer.h"
#include "sluice/communicator.h"
#include "trainer/learn/setup.h"

namespace sluice::trainer {

// The ranks that each hold a copy of the dense layers, and the collectives that they run between
// steps. Until Join, the group is this rank alone. Tensors are in host memory, whatever the places.
class ProcessGroup {
 public:
  absl::Status Join(const Setup& setup);

  // Null if there is no ring.
  Communicator* communicator() { return communicator_ ? &*communicator_ : nullptr; }
  bool alone() const { return !communicator_ || communicator_->world() == 1; }
  // OK until the ring fails.
  absl::Status status() const { return communicator_ ? communicator_->status() : absl::OkStatus(); }

  // Returns rank 0's tensor on every rank. It may have at most two dims.
  absl::StatusOr<LoDTensor> BroadcastFromRank0(const LoDTensor& tensor);
  absl::StatusOr<std::vector<int64_t>> AllReduceMax(std::vector<int64_t> numbers);
  // Waits for every rank, for as long as they are alive.
  absl::Status Barrier();

  // Cancels `call` if the ring fails before the next call is given. A step's exchange with the
  // servers waits for every rank, and the servers notice that one has died much later than the ring
  // does.
  void CancelOnFailure(const Pending& call);

 private:
  absl::StatusOr<std::vector<LoDTensor>> OnEveryPlace(const LoDTensor& tensor) const;
  absl::StatusOr<LoDTensor> Broadcast(const LoDTensor& tensor);
  void PollForFailure();

  std::vector<Place> places_;
  std::optional<Communicator> communicator_;

  Mutex mutex_;
  std::optional<Pending> call_to_cancel_ ABSL_GUARDED_BY(mutex_);
  // This is the last member, because its thread uses the others.
  Timer timer_;
};

}  // namespace sluice::trainer
