#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "core/thread/mutex.h"

namespace sluice {

// A version of a published scope that a reader has.
struct HeldVersion {
  uint64_t version = 0;
  // What deltas name as their base. With 0 the reader gets whole values.
  uint64_t upload = 0;
  // That of the scope's home when the version was read, or 0.
  uint64_t instance = 0;
};

// The last few versions of each scope that Client::Follow has delivered, since its caller names one
// only by its number. Thread-safe.
class FollowedVersions {
 public:
  HeldVersion Find(const std::string& scope, uint64_t version) const {
    MutexLock lock(mutex_);
    const auto found = by_scope_.find(scope);
    if (found == by_scope_.end()) return {version};
    const auto held = std::ranges::find(found->second, version, &HeldVersion::version);
    return held != found->second.end() ? *held
                                       : HeldVersion{version, 0, found->second.front().instance};
  }

  void Note(const std::string& scope, const HeldVersion& held) {
    constexpr size_t kMostRemembered = 64;
    MutexLock lock(mutex_);
    std::deque<HeldVersion>& versions = by_scope_[scope];
    versions.push_front(held);
    if (versions.size() > kMostRemembered) versions.pop_back();
  }

 private:
  mutable Mutex mutex_;
  // The newest first.
  absl::flat_hash_map<std::string, std::deque<HeldVersion>> by_scope_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
