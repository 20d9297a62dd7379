#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/thread/mutex.h"

namespace sluice::test {

// The state of a pretended machine with two GPUs. In a program that links fake_gpus.cc, it stands
// behind the CUDA runtime, the driver and NCCL. GPU memory is host memory, and work is done as soon
// as it is queued. It keeps these rules of the real libraries:
//
// - cudaSetDevice makes a context. So does nearly every other call on a thread with none, on GPU 0.
// - During a capture, a thread in the default capture mode may not query, wait, allocate or free.
// - A call that allocates or frees can deadlock with a group that has started on only some GPUs.
// - NCCL returns to the thread's device with cudaSetDevice.
// - NCCL before 2.26 goes back to the storage of the thread that ended a communicator's last group.
struct FakeGpus {
  static FakeGpus& Get();

  // Forgets the contexts, the faults and the settings.
  void Reset();

  Mutex mutex;
  // The GPUs on which the process has a context.
  std::set<int> contexts ABSL_GUARDED_BY(mutex);
  // What would have gone wrong on real GPUs.
  std::vector<std::string> faults ABSL_GUARDED_BY(mutex);
  int event_queries ABSL_GUARDED_BY(mutex) = 0;

  // The test sets the rest.
  int nccl_version ABSL_GUARDED_BY(mutex) = 0;
  // While this is set, no event is reached.
  bool busy ABSL_GUARDED_BY(mutex) = false;
  // The stream that is being captured into a graph, if any.
  const void* captured_stream ABSL_GUARDED_BY(mutex) = nullptr;
  // Runs after a group's kernel has started on the first GPU, and before it does on the second.
  std::function<void()> between_launches ABSL_GUARDED_BY(mutex);
};

}  // namespace sluice::test
