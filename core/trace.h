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

// Converts a time of the monotonic clock to a date. The offset between the two is fixed at the
// first call, so spans stay in order if someone sets the system's date.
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

// Writes the spans in Chrome's trace format, which Perfetto opens. Names may hold any bytes.
std::string ToChromeJson(const std::vector<ProcessTrace>& processes);

// Keeps the latest spans. Thread-safe.
class TraceRecorder {
 public:
  explicit TraceRecorder(size_t max_spans = 1 << 18) : max_spans_(max_spans) {}

  // Switches recording on for `owner`, such as a `sluice trace` command, until the lease runs out,
  // so that an owner that dies does not leave it on. The owner may call again to renew the lease.
  // Returns false while another owner has a lease. A new owner starts with no spans.
  bool Lease(uint64_t owner, absl::Duration lease);
  // Ends the lease, and drops the spans.
  void Release();
  // Hot paths may ask this, because it costs one atomic load while nobody has a lease.
  bool leased() const {
    const Deadline until = leased_until_.load(std::memory_order_relaxed);
    return until != Deadline() && StillLeased(until);
  }
  TraceRecorder* IfLeased() { return leased() ? this : nullptr; }

  // A span without a track goes on the calling thread's track.
  void Add(TraceSpan span);
  // Adds a span that ends now.
  void AddSince(Clock::time_point begin, std::string name, std::string track,
                std::string detail = "");

  // Hands over the spans, oldest first, and starts afresh.
  std::vector<TraceSpan> Take();
  // Returns how many old spans were dropped to make room since the last call.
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

// Records its own lifetime, by default on the calling thread's track. `name` and `track` must
// outlive it. With a null recorder it does nothing, and reads no clock.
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
