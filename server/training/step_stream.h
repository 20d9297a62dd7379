#pragma once

#include <map>
#include <memory>

#include "server/call.h"
#include "server/training/job_state.h"
#include "server/training/step_flow.h"

namespace sluice {

// Works the dense part of a synchronous step out while its gradients arrive. Once every trainer's
// push that ends the step has been announced, each large block that they all have a gradient for
// gets a DenseShadow. A range of that is stepped when the last copy of it lands, and then leaves
// for the trainers that pull it. Thread-safe.
//
// All of this is a guess. The pushes still take the ordinary way when they are whole, and the
// applier adopts only the shadows that match the step which it finds.
class StepStream {
 public:
  // One trainer's part in the stream, which ends when this is destroyed. That may be under any
  // lock but the stream's.
  class Entry {
   public:
    Entry(StepStream& stream, int rank, uint64_t id) : stream_(stream), rank_(rank), id_(id) {}
    Entry(const Entry&) = delete;
    ~Entry() { Leave(); }

    // A range of the payload has landed, and is finite.
    void OnArrived(uint64_t offset, uint64_t size) { stream_.OnArrived(rank_, id_, offset, size); }
    void Leave() { stream_.Leave(rank_, id_); }

   private:
    StepStream& stream_;
    const int rank_;
    const uint64_t id_;
  };

  StepStream(JobState& job, Variables& variables, const MemoryBudget& budget)
      : job_(job), variables_(variables), budget_(budget) {}

  // Call it before any of the payload arrives. Null if the push can have no part.
  std::shared_ptr<Entry> Join(const Caller& caller, const v1::Train& train,
                              const ArrivingPush& push, EarlyAnswer::Begin begin_answer);

  // For the step that is about to apply. The stream then starts afresh.
  Applier::Shadows TakeShadows();

 private:
  void OnArrived(int rank, uint64_t id, uint64_t offset, uint64_t size);
  void Leave(int rank, uint64_t id);

  JobState& job_;
  Variables& variables_;
  const MemoryBudget& budget_;

  Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int, StreamedPush> members_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<StepFlow> flow_ ABSL_GUARDED_BY(mutex_);  // Null until all have joined.
};

}  // namespace sluice
