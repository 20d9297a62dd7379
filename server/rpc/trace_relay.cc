#include "server/rpc/trace_relay.h"

#include <utility>

#include "core/status.h"
#include "transport/messages/spans.h"

namespace sluice {

Reply TraceRelay::Fetch(const Caller& caller, const v1::Trace& request) {
  if (caller.read_only) return {PermissionDenied("a read-only token cannot record a trace")};
  if (!recorder_.Lease(caller.client, TraceLease(request.lease_ms()))) {
    return {FailedPrecondition("another trace is being recorded; try again when it has ended")};
  }
  Reply reply;
  v1::Spans& own = *reply.response.add_spans() = TakeSpans(recorder_);
  MutexLock lock(mutex_);
  if (std::exchange(tracer_, caller.client) == caller.client) {
    own.set_dropped(own.dropped() + dropped_);
    for (v1::Spans& spans : held_) *reply.response.add_spans() = std::move(spans);
  }
  held_.clear();
  held_bytes_ = dropped_ = 0;
  return reply;
}

v1::Frame TraceRelay::Prompt(const v1::Trace& request) {
  v1::Frame frame;
  frame.mutable_trace_prompt()->set_lease_ms(request.lease_ms());
  frame.mutable_trace_prompt()->set_sent_ns(absl::ToUnixNanos(TraceTime()));
  return frame;
}

void TraceRelay::Accept(const Caller& caller, v1::Spans spans) {
  constexpr size_t kMostHeldBytes = 32 * kMiB;
  if (!recorder_.leased()) return;
  spans.set_received_ns(absl::ToUnixNanos(TraceTime()));
  caller.rank >= 0 ? spans.set_rank(caller.rank) : spans.clear_rank();
  const size_t bytes = spans.SpaceUsedLong();
  MutexLock lock(mutex_);
  if (held_bytes_ + bytes > kMostHeldBytes) {
    dropped_ += spans.spans_size();
    return;
  }
  held_bytes_ += bytes;
  held_.push_back(std::move(spans));
}

}  // namespace sluice
