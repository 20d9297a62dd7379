#pragma once

#include <atomic>
#include <cstdint>

namespace sluice {

// A reader-writer lock that lets its callers in by order of arrival, so that a stream of readers
// cannot starve a writer, as it does with std::shared_mutex. Use it with std::shared_lock and
// std::unique_lock.
//
// It belongs to no thread, so one thread may unlock what another has locked, and it is small enough
// for every shard to have one. A reader must not lock it twice: a writer in between would wait for
// the first hold, and the second for the writer.
class FairSharedMutex {
 public:
  void lock() {
    const uint32_t ahead = arrived_.fetch_add(kWriter);
    for (uint32_t left; (left = left_.load()) != ahead;) left_.wait(left);
  }
  void unlock() { Leave(kWriter); }

  void lock_shared() {
    const uint16_t writers_ahead = arrived_.fetch_add(kReader);
    for (uint32_t left; static_cast<uint16_t>(left = left_.load()) != writers_ahead;) {
      left_.wait(left);
    }
  }
  void unlock_shared() { Leave(kReader); }

 private:
  // Both counters have the writers in their low half and the readers in their high half.
  static constexpr uint32_t kWriter = 1;
  static constexpr uint32_t kReader = 1 << 16;

  void Leave(uint32_t who) {
    left_.fetch_add(who);
    left_.notify_all();
  }

  std::atomic<uint32_t> arrived_ = 0;
  std::atomic<uint32_t> left_ = 0;
};

}  // namespace sluice
