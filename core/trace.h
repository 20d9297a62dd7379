#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "core/thread/mutex.h"

namespace sluice {

// The date, by the monotonic clock: setting the date later does not move it.
absl::Time TraceTime(Clock::time_point when = Clock::now());

struct TraceSpan {
  std::string name;
  // Spans of one track share a line of the picture. Those that neither nest nor follow one another
  // get more lines.
  std::string track;
  absl::Time begin;
  absl::Time end;
  std::string detail;
};

struct ProcessTrace {
  std::string process;
  std::vector<TraceSpan> spans;
};

// Chrome's trace format, which Perfetto opens. Names may hold any bytes.
std::string ToChromeJson(const std::vector<ProcessTrace>& processes);

// Keeps the latest spans. Thread-safe.
class TraceRecorder {
 public:
  explicit TraceRecorder(size_t max_spans = 1 << 18) : max_spans_(max_spans) {}

  // For a recorder that is switched on from outside. `owner` has it until the lease runs out, and
  // may renew that. Returns false while another has it. A new owner starts with no spans.
  bool Lease(uint64_t owner, absl::Duration lease);
  // Ends the lease, and drops the spans.
  void Release();
  // Costs one load while nobody has a lease.
  bool leased() const {
    const Deadline until = leased_until_.load(std::memory_order_relaxed);
    return until != Deadline() && StillLeased(until);
  }
  TraceRecorder* IfLeased() { return leased() ? this : nullptr; }

  // A span without a track goes on the calling thread's.
  void Add(TraceSpan span);
  // Adds a span that ends now.
  void AddSince(Clock::time_point begin, std::string name, std::string track,
                std::string detail = "");

  // Hands over the spans, oldest first, and starts afresh.
  std::vector<TraceSpan> Take();
  // How many spans were pushed out since the last call.
  uint64_t TakeDropped() { return dropped_.exchange(0); }

 private:
  bool StillLeased(Deadline until) const;

  const size_t max_spans_;
  mutable std::atomic<Deadline> leased_until_ = Deadline();
  std::atomic<uint64_t> dropped_ = 0;

  Mutex mutex_;
  uint64_t owner_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<TraceSpan> spans_ ABSL_GUARDED_BY(mutex_);
};

// Records its own lifetime, by default on the calling thread's track. The texts must outlive it.
// With a null recorder it does nothing, and reads no clock.
class ScopedSpan {
 public:
  ScopedSpan(TraceRecorder* recorder, std::string_view name, std::string_view track = "");
  ScopedSpan(const ScopedSpan&) = delete;
  ScopedSpan& operator=(const ScopedSpan&) = delete;
  ~ScopedSpan();

 private:
  TraceRecorder* recorder_;
  std::string_view name_;
  std::string_view track_;
  Clock::time_point begin_;
};

}  // namespace sluice
