#include <malloc.h>

#include "absl/synchronization/mutex.h"
#include "sluice/buffer.h"
#include "sluice/server.h"

namespace sluice {

void TuneProcessForTransfers() {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 256 * kMiB);
  mallopt(M_TOP_PAD, 16 * kMiB);
  mallopt(M_MMAP_THRESHOLD, 32 * kMiB);
#endif
  // Some distributions build Abseil with its deadlock detector on, which slows each of gRPC's
  // locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace sluice
