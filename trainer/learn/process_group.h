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

// The ranks that each hold the dense layers, and what they tell each other between steps. Until
// Join, it is this rank alone. Tensors are in host memory, whatever the places.
class ProcessGroup {
 public:
  absl::Status Join(const Setup& setup);

  // Null if there is no ring.
  Communicator* communicator() { return communicator_ ? &*communicator_ : nullptr; }
  bool alone() const { return !communicator_ || communicator_->world() == 1; }
  // OK until the ring fails.
  absl::Status status() const { return communicator_ ? communicator_->status() : absl::OkStatus(); }

  // Rank 0's tensor, which has at most two dims.
  absl::StatusOr<LoDTensor> BroadcastFromRank0(const LoDTensor& tensor);
  absl::StatusOr<std::vector<int64_t>> AllReduceMax(std::vector<int64_t> numbers);
  // Waits for as long as the others live.
  absl::Status Barrier();

  // Cancels the latest such call when the ring fails. A step's exchange with the servers waits for
  // every rank, and they cannot tell that one has died until it has long been silent.
  void CancelOnFailure(const Pending& call);

 private:
  absl::StatusOr<std::vector<LoDTensor>> OnEveryPlace(const LoDTensor& tensor) const;
  absl::StatusOr<LoDTensor> Broadcast(const LoDTensor& tensor);
  void PollForFailure();

  std::vector<Place> places_;
  std::optional<Communicator> communicator_;

  Mutex mutex_;
  std::optional<Pending> call_to_cancel_ ABSL_GUARDED_BY(mutex_);
  Timer timer_;  // Last: its thread uses the others.
};

}  // namespace sluice::trainer
