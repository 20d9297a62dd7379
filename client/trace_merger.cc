#include "client/trace_merger.h"

#include <algorithm>

#include "client/call/trace.h"
#include "core/status.h"
#include "transport/messages/spans.h"

namespace sluice {
namespace {

std::vector<TraceSpan> Shifted(std::vector<TraceSpan> spans, absl::Duration lead) {
  for (TraceSpan& span : spans) {
    span.begin -= lead;
    span.end -= lead;
  }
  return spans;
}

// While it has no call in flight, a trainer computes or reads its data.
void AddGapsBetweenCalls(std::vector<TraceSpan>& spans) {
  std::vector<std::pair<absl::Time, absl::Time>> calls;
  for (const TraceSpan& span : spans) {
    if (span.track == ClientTrace::kCalls) calls.emplace_back(span.begin, span.end);
  }
  if (calls.empty()) return;
  std::sort(calls.begin(), calls.end());
  absl::Time idle_since = calls.front().first;
  for (const auto& [begin, end] : calls) {
    if (idle_since < begin) {
      spans.push_back({"between calls", ClientTrace::kCalls, idle_since, begin});
    }
    idle_since = std::max(idle_since, end);
  }
}

}  // namespace

absl::Duration TraceMerger::Source::Lead() const {
  // Clocks that cannot be told apart are usually one clock, or closer than the estimate.
  return absl::AbsDuration(lead) <= uncertainty ? absl::ZeroDuration() : lead;
}

TraceMerger::TraceMerger(std::vector<std::string> servers)
    : addresses_(std::move(servers)), servers_(addresses_.size()) {}

void TraceMerger::Add(int server, v1::Response response, absl::Time asked, absl::Time answered) {
  if (response.spans().empty()) return;
  v1::Spans& own = *response.mutable_spans(0);
  own.set_prompted_ns(absl::ToUnixNanos(asked));
  own.set_received_ns(absl::ToUnixNanos(answered));
  Absorb(own, server, servers_[server]);
  for (int i = 1; i < response.spans_size(); ++i) {
    v1::Spans& spans = *response.mutable_spans(i);
    Absorb(spans, server, clients_[spans.process()]);
  }
}

void TraceMerger::Absorb(v1::Spans& spans, int server, Source& source) {
  source.origin = spans.origin();
  if (spans.has_rank()) source.rank = spans.rank();
  spans_ += spans.spans_size();
  dropped_ += spans.dropped();
  for (v1::Spans::Span& span : *spans.mutable_spans()) {
    source.spans.push_back(DecodeSpan(std::move(span)));
  }
  const absl::Time prompted = absl::FromUnixNanos(spans.prompted_ns());
  const absl::Duration half_trip = (absl::FromUnixNanos(spans.received_ns()) - prompted) / 2;
  if (spans.prompted_ns() == 0 || half_trip >= source.uncertainty) return;
  source.lead = absl::FromUnixNanos(spans.sent_ns()) - (prompted + half_trip);
  source.uncertainty = half_trip;
  source.via = server;
}

std::vector<ProcessTrace> TraceMerger::Finish() && {
  std::vector<ProcessTrace> processes;
  for (size_t i = 0; i < servers_.size(); ++i) {
    Source& server = servers_[i];
    if (server.origin.empty()) continue;
    processes.push_back({Cat("server ", addresses_[i], " (", server.origin, ")"),
                         Shifted(std::move(server.spans), server.Lead())});
  }
  std::multimap<unsigned, Source*> by_rank;  // Which puts -1 last.
  for (auto& [process, client] : clients_) by_rank.emplace(client.rank, &client);
  for (const auto& [order, client] : by_rank) {
    if (client->rank < 0 && client->spans.empty()) continue;
    AddGapsBetweenCalls(client->spans);
    const std::string role = client->rank < 0 ? "client" : Cat("trainer ", client->rank);
    const absl::Duration lead = client->Lead() + servers_[client->via].Lead();
    processes.push_back(
        {Cat(role, " (", client->origin, ")"), Shifted(std::move(client->spans), lead)});
  }
  return processes;
}

}  // namespace sluice
