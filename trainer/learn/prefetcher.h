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
  // Each reader gets a thread. They must be alike.
  Prefetcher(std::vector<data::BatchReader> readers, int places, int64_t begin, int64_t end);
  ~Prefetcher();

  // Requires a step that was not taken yet.
  absl::StatusOr<StepInput> Next();

 private:
  void Work(data::BatchReader& reader, int64_t first);
  bool AwaitRoom(int64_t step);

  std::vector<data::BatchReader> readers_;
  const int places_;
  const int64_t end_;
  // The readers take turns of this many steps. A round is a turn of each.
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
