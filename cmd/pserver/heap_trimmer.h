#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "core/memory/resident_memory.h"

namespace sluice {

// Gives memory that the process has freed back to the kernel, once the process has outgrown the
// server's limit. Until then it stays, since using it again is faster than getting new pages.
class HeapTrimmer {
 public:
  // Takes the value of --max-memory. Create it before any thread starts.
  explicit HeapTrimmer(uint64_t max_memory_bytes);

  // Trims if that is due, and returns how soon to call it again.
  absl::Duration Check();

 private:
  const uint64_t limit_;
  const ResidentMemory resident_;
  uint64_t least_bytes_ = 0;  // The least that was resident since the last trim.
};

}  // namespace sluice
