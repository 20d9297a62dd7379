#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "core/mutex.h"

namespace sluice {

struct TraceSpan {
  std::string name;
  // Spans of one track share a line of the picture, so they should nest or follow one another.
  std::string track;
  // Wall-clock times, so that the traces of several processes line up.
  absl::Time begin;
  absl::Time end;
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

  // A span without a track goes on the calling thread's.
  void Add(TraceSpan span);

  // Hands over the spans, oldest first, and starts afresh.
  std::vector<TraceSpan> Take();

 private:
  const size_t max_spans_;

  Mutex mutex_;
  std::deque<TraceSpan> spans_ ABSL_GUARDED_BY(mutex_);
};

// Records its own lifetime on the calling thread's track. `name` must outlive it. With a null
// recorder it does nothing, and reads no clock.
class ScopedSpan {
 public:
  ScopedSpan(TraceRecorder* recorder, std::string_view name);
  ScopedSpan(const ScopedSpan&) = delete;
  ScopedSpan& operator=(const ScopedSpan&) = delete;
  ~ScopedSpan();

 private:
  TraceRecorder* recorder_;
  std::string_view name_;
  absl::Time begin_;
};

}  // namespace sluice
