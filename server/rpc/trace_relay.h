#pragma once

#include <vector>

#include "core/trace.h"
#include "server/call.h"

namespace sluice {

// Holds the spans that clients send until the one who traces fetches them with the server's own.
// Thread-safe.
class TraceRelay {
 public:
  explicit TraceRelay(TraceRecorder& recorder) : recorder_(recorder) {}

  // After a reply that is OK, send every other client the Prompt.
  Reply Fetch(const Caller& caller, const v1::Trace& request);
  static v1::Frame Prompt(const v1::Trace& request);

  // Takes a client's answer to a prompt.
  void Accept(const Caller& caller, v1::Spans spans);

 private:
  TraceRecorder& recorder_;

  Mutex mutex_;
  uint64_t tracer_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<v1::Spans> held_ ABSL_GUARDED_BY(mutex_);
  size_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
