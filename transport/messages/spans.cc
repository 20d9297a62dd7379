#include "transport/messages/spans.h"

#include <google/protobuf/descriptor.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/status.h"

namespace sluice {

std::string OpName(int op) {
  const auto* field = v1::Request::descriptor()->FindFieldByNumber(op);
  return field != nullptr ? std::string(field->name()) : "unknown";
}

absl::Duration TraceLease(uint64_t lease_ms) {
  constexpr uint64_t kLongestLeaseMs = 60'000;
  return absl::Milliseconds(std::min(lease_ms, kLongestLeaseMs));
}

v1::Spans TakeSpans(TraceRecorder& recorder) {
  v1::Spans spans;
  for (TraceSpan& span : recorder.Take()) {
    v1::Spans::Span& encoded = *spans.add_spans();
    encoded.set_name(std::move(span.name));
    encoded.set_track(std::move(span.track));
    encoded.set_detail(std::move(span.detail));
    encoded.set_begin_ns(absl::ToUnixNanos(span.begin));
    encoded.set_duration_ns(absl::ToInt64Nanoseconds(span.end - span.begin));
  }
  spans.set_dropped(recorder.TakeDropped());
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  spans.set_origin(Cat(host.data(), ", pid ", getpid()));
  spans.set_sent_ns(absl::ToUnixNanos(TraceTime()));
  return spans;
}

TraceSpan DecodeSpan(v1::Spans::Span span) {
  const absl::Time begin = absl::FromUnixNanos(span.begin_ns());
  return {std::move(*span.mutable_name()), std::move(*span.mutable_track()), begin,
          begin + absl::Nanoseconds(std::max<int64_t>(span.duration_ns(), 0)),
          std::move(*span.mutable_detail())};
}

}  // namespace sluice
