#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "core/trace.h"
#include "server/call.h"

namespace sluice {

class Variables;

// Counts durations in buckets, without a lock. Thread-safe.
class Latencies {
 public:
  // Upper bounds. One more bucket takes the rest.
  static constexpr std::array<double, 13> kSeconds = {1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1,
                                                      0.3,  1,    3,    10,   30,   100};

  void Add(Clock::duration took);

  uint64_t count(size_t bucket) const { return counts_[bucket]; }
  double seconds() const { return static_cast<double>(nanos_) / 1e9; }

 private:
  std::array<std::atomic<uint64_t>, kSeconds.size() + 1> counts_ = {};
  std::atomic<uint64_t> nanos_ = 0;
};

// What a server counts and records about itself, for metrics, status and traces. Thread-safe.
class Telemetry {
 public:
  // A request's kind is the number of its op, or this one for any call of Fluid's service.
  static constexpr int kFluidKind = 1;
  static constexpr int kKinds = 64;

  struct Requests {
    // A request that came at `began` has been answered.
    void Count(Clock::time_point began, bool ok, uint64_t bytes_sent);

    Latencies latencies;
    std::atomic<uint64_t> errors = 0;
    std::atomic<uint64_t> received_bytes = 0;
    std::atomic<uint64_t> sent_bytes = 0;
  };

  static std::string KindName(int kind);
  // Where a caller's requests stand in a trace.
  static std::string TrackOf(const Caller& caller);

  Requests& requests(int kind) { return requests_.at(kind); }
  const Latencies& updates() const { return updates_; }
  // Those that took some weights from a shadow.
  std::atomic<uint64_t>& streamed_steps() { return streamed_steps_; }
  // The deltas of published parts that the server has worked out itself.
  std::atomic<uint64_t>& delta_encodings() { return delta_encodings_; }
  // Add to it only while it is leased.
  TraceRecorder& trace() { return trace_; }

  // Gradients have applied since `began`: those of a synchronous step, or with step 0 of one push.
  void Applied(Clock::time_point began, uint64_t step);
  // The caller may go on, after waiting for slower trainers since `began`.
  void Waited(Clock::time_point began, const Caller& caller);

  // Adds the uptime, the traffic and the tables.
  void Report(const Variables& variables, v1::ServerStatus& status) const;

 private:
  const Clock::time_point started_ = Clock::now();
  std::array<Requests, kKinds> requests_;
  Latencies updates_;
  std::atomic<uint64_t> streamed_steps_ = 0;
  std::atomic<uint64_t> delta_encodings_ = 0;
  TraceRecorder trace_;
};

}  // namespace sluice
