#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace sluice::checkpoint {

// Keeps a partition's primary from saving once a later one has taken over, whether it has heard of
// that or not. The later one leaves a note of its term in the checkpoint folder. Outside a cluster
// it does nothing. Thread-safe.
class TermFence {
 public:
  // `instance` is as in PartitionIdentity, or 0 outside a cluster.
  TermFence(const std::string& folder, int partition, uint64_t instance);

  // For a backup that becomes the primary of that term.
  absl::Status Raise(uint64_t term);
  absl::Status Check() const;
  // Goes into the names of half-written files, so that no two primaries write one.
  std::string tag() const;
  static std::string WithoutTag(const std::string& name);

 private:
  uint64_t NotedTerm() const;

  const std::string path_;
  const uint64_t instance_;
  // 0 for a partition's first primary.
  std::atomic<uint64_t> term_ = 0;
};

}  // namespace sluice::checkpoint
