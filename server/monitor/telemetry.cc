#include "server/monitor/telemetry.h"

#include <algorithm>

#include "core/status.h"
#include "server/store/variables.h"
#include "transport/messages/spans.h"

namespace sluice {

void Latencies::Add(Clock::duration took) {
  const double seconds = std::chrono::duration<double>(took).count();
  ++counts_[std::lower_bound(kSeconds.begin(), kSeconds.end(), seconds) - kSeconds.begin()];
  nanos_ += std::chrono::nanoseconds(took).count();
}

void Telemetry::Requests::Count(Clock::time_point began, bool ok, uint64_t bytes_sent) {
  latencies.Add(Clock::now() - began);
  if (!ok) ++errors;
  if (bytes_sent > 0) sent_bytes += bytes_sent;
}

std::string Telemetry::KindName(int kind) { return kind == kFluidKind ? "fluid" : OpName(kind); }

std::string Telemetry::TrackOf(const Caller& caller) {
  return caller.rank >= 0 ? Cat("trainer ", caller.rank) : "other clients";
}

void Telemetry::Applied(Clock::time_point began, uint64_t step) {
  updates_.Add(Clock::now() - began);
  if (!trace_.leased()) return;
  trace_.AddSince(began, "apply", "updates", step != 0 ? Cat("step ", step) : "");
}

void Telemetry::Waited(Clock::time_point began, const Caller& caller) {
  if (trace_.leased()) trace_.AddSince(began, "wait for the step", TrackOf(caller));
}

void Telemetry::Report(const Variables& variables, v1::ServerStatus& status) const {
  constexpr int kMostTables = 256;
  status.set_uptime_ms(absl::ToInt64Milliseconds(Since(started_)));
  for (const Requests& kind : requests_) {
    status.set_received_bytes(status.received_bytes() + kind.received_bytes);
    status.set_sent_bytes(status.sent_bytes() + kind.sent_bytes);
  }
  for (const ParameterPtr& declared : variables.Parameters()) {
    if (!declared->is_table()) continue;
    if (status.tables_size() == kMostTables) break;
    v1::ServerStatus::Table& table = *status.add_tables();
    table.set_name(declared->declaration().name());
    table.set_rows(declared->parameter()->rows());
    table.set_bytes(declared->parameter()->bytes());
  }
}

}  // namespace sluice
