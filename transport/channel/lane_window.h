#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

#include "core/thread/mutex.h"
#include "sluice/buffer.h"

namespace sluice {

// How many chunks a sender may have on one lane that the receiver has not yet copied.
//
// It must cover the round trip, and beyond that should be small, so that the bytes are still in the
// cache when they are copied. gRPC's own window grows to hundreds of megabytes when the receiver is
// slow, all of which it would buffer.
class LaneWindow {
 public:
  static constexpr size_t kLeastBytes = 2 * kMiB;
  static constexpr size_t kMostBytes = 16 * kMiB;
  // What one thread can move, and so the most that a lane has to carry.
  static constexpr double kBytesPerSecond = 3e9;

  // The chunks that a receiver copies before it returns their credit. Every window is larger.
  static uint32_t CreditBatch(size_t chunk_bytes) { return Chunks(kLeastBytes, chunk_bytes) / 4; }

  // A window that follows the shortest round trip seen.
  static LaneWindow Adaptive(size_t chunk_bytes) {
    return {chunk_bytes, Chunks(kLeastBytes, chunk_bytes)};
  }
  static LaneWindow Fixed(uint32_t chunks) { return {0, chunks}; }

  uint32_t size() const { return size_; }
  bool full() const { return in_use_ >= size_; }

  void Take(Clock::time_point now) {
    if (in_use_++ == 0) first_sent_ = now;
  }
  // Undoes Take, for a chunk that was not sent after all.
  void Untake() { --in_use_; }

  // Fails if that many chunks are not on their way.
  [[nodiscard]] bool Credit(uint32_t chunks, Clock::time_point now) {
    if (chunks > in_use_) return false;
    in_use_ -= chunks;
    if (chunks == 0 || chunk_bytes_ == 0 || !first_sent_) return true;
    round_trip_ = std::min<std::chrono::duration<double>>(round_trip_, now - *first_sent_);
    first_sent_.reset();
    const auto bytes = static_cast<size_t>(round_trip_.count() * kBytesPerSecond);
    size_ = Chunks(std::clamp(bytes, kLeastBytes, kMostBytes), chunk_bytes_);
    return true;
  }

 private:
  LaneWindow(size_t chunk_bytes, uint32_t size) : chunk_bytes_(chunk_bytes), size_(size) {}

  static uint32_t Chunks(size_t bytes, size_t chunk_bytes) {
    return std::clamp<size_t>(bytes / chunk_bytes, 4, 256);
  }

  size_t chunk_bytes_;  // 0 if the size is fixed.
  uint32_t size_;
  uint32_t in_use_ = 0;
  // Only a chunk that finds the lane empty measures the link and not a queue.
  std::optional<Clock::time_point> first_sent_;
  std::chrono::duration<double> round_trip_ = std::chrono::seconds(1);
};

}  // namespace sluice
