#pragma once

#include <cstdint>
#include <map>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

// Prepares the inputs of steps [begin, end) ahead of time. Steps count from 0 across epochs, and a
// step's input depends on its number alone.
class Prefetcher {
 public:
  // Each reader gets a thread. All of them must read the same dataset with the same options.
  Prefetcher(std::vector<data::BatchReader> readers, int places, int64_t begin, int64_t end);
  ~Prefetcher();

  // Returns the next step's input. Do not call it after step `end` - 1 has been returned.
  absl::StatusOr<StepInput> Next();

 private:
  void Work(data::BatchReader& reader, int64_t first);
  bool AwaitRoom(int64_t step);

  std::vector<data::BatchReader> readers_;
  const int places_;
  const int64_t end_;
  // Each reader prepares `turn_` consecutive steps at a time. `round_` is the steps in one turn of
  // every reader.
  const int64_t turn_;
  const int64_t round_;

  Mutex mutex_;
  CondVar has_input_;
  CondVar has_room_;
  std::map<int64_t, absl::StatusOr<StepInput>> ready_ ABSL_GUARDED_BY(mutex_);
  int64_t next_ ABSL_GUARDED_BY(mutex_);
  // Readers may prepare the steps before this one. It moves in strides, so they wake seldom.
  int64_t horizon_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::vector<std::thread> threads_;
};

}  // namespace sluice::trainer
