#include "server/rpc/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <limits>
#include <map>

#include "core/memory/block_pool.h"
#include "core/status.h"
#include "transport/messages/cluster_map.h"
#include "transport/messages/status_words.h"

namespace sluice {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using TrainerStatus = v1::ServerStatus::Trainer;

// Higher ranks count in the totals alone.
constexpr int kRanksWithMetrics = 1024;

double SecondsOf(uint64_t millis) { return static_cast<double>(millis) / 1e3; }

// Gathers samples into their families.
class Samples {
 public:
  template <typename T>
  void Gauge(const char* name, const char* help, T value, Labels labels = {}) {
    Add(name, help, prometheus::MetricType::Gauge, std::move(labels)).gauge.value =
        static_cast<double>(value);
  }

  template <typename T>
  void Counter(const char* name, const char* help, T value, Labels labels = {}) {
    Add(name, help, prometheus::MetricType::Counter, std::move(labels)).counter.value =
        static_cast<double>(value);
  }

  void Histogram(const char* name, const char* help, const Latencies& latencies,
                 Labels labels = {}) {
    auto& out = Add(name, help, prometheus::MetricType::Histogram, std::move(labels)).histogram;
    for (size_t i = 0; i <= Latencies::kSeconds.size(); ++i) {
      out.sample_count += latencies.count(i);
      out.bucket.push_back({out.sample_count, i < Latencies::kSeconds.size()
                                                  ? Latencies::kSeconds[i]
                                                  : std::numeric_limits<double>::infinity()});
    }
    out.sample_sum = latencies.seconds();
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help, prometheus::MetricType type,
                                Labels labels) {
    const auto [place, added] = places_.try_emplace(name, families_.size());
    if (added) families_.push_back({name, help, type});
    prometheus::ClientMetric& metric = families_[place->second].metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }

  std::map<std::string_view, size_t> places_;
  std::vector<prometheus::MetricFamily> families_;
};

void AddServerSamples(const v1::ServerStatus& status, Samples& out) {
  out.Gauge("sluice_info", "Always 1.", 1,
            {{"version", SLUICE_VERSION}, {"mode", ModeWord(status)}});
  out.Gauge("sluice_uptime_seconds", "Time since the start.", SecondsOf(status.uptime_ms()));
  out.Gauge("sluice_clients", "Clients that the server knows.", status.clients());
  out.Gauge("sluice_waiting_requests", "Requests that wait for a step or a variable.",
            status.waiting_requests());
}

void AddRequestSamples(Telemetry& telemetry, Samples& out) {
  std::vector<int> kinds = {Telemetry::kFluidKind};
  const auto* ops = v1::Request::descriptor()->FindOneofByName("op");
  for (int i = 0; i < ops->field_count(); ++i) kinds.push_back(ops->field(i)->number());
  std::erase(kinds, v1::Request::kReplicate);
  for (const int kind : kinds) {
    const Telemetry::Requests& requests = telemetry.requests(kind);
    const Labels op = {{"op", Telemetry::KindName(kind)}};
    out.Histogram("sluice_request_duration_seconds",
                  "From a request's first byte until its answer is ready, with its waits.",
                  requests.latencies, op);
    out.Counter("sluice_request_errors_total", "Requests that were answered with an error.",
                requests.errors.load(), op);
    out.Counter("sluice_received_bytes_total", "Payload of requests.",
                requests.received_bytes.load(), op);
    out.Counter("sluice_sent_bytes_total", "Payload of answers.", requests.sent_bytes.load(), op);
  }
  out.Counter("sluice_delta_encodings_total", "Deltas of published parts worked out here.",
              telemetry.delta_encodings().load());
}

void AddMemorySamples(const v1::ServerStatus& status, const MemoryBudget& budget, Samples& out) {
  out.Gauge("sluice_memory_bytes", "Memory that counts against the limit.", status.memory_bytes());
  out.Gauge("sluice_memory_limit_bytes", "The memory limit.", status.memory_limit_bytes());
  for (const v1::ServerStatus::Table& table : status.tables()) {
    const Labels name = {{"table", table.name()}};
    out.Gauge("sluice_table_rows", "A table's rows on this server.", table.rows(), name);
    out.Gauge("sluice_table_bytes", "Their values, optimizer state and index.", table.bytes(),
              name);
  }
  const auto add_pool = [&](const char* pool, const BlockPool::Usage& usage) {
    const char* help = "The process's pooled buffers.";
    out.Gauge("sluice_pool_bytes", help, usage.lent_bytes, {{"pool", pool}, {"state", "lent"}});
    out.Gauge("sluice_pool_bytes", help, usage.idle_bytes, {{"pool", pool}, {"state", "idle"}});
  };
  const BlockPool::Usage shared = BlockPool::Host().usage();
  const BlockPool::Usage own = budget.pool_usage();
  add_pool("host", {shared.lent_bytes + own.lent_bytes, shared.idle_bytes + own.idle_bytes});
  add_pool("pinned", BlockPool::Pinned().usage());
}

void AddJobSamples(const v1::ServerStatus& status, Telemetry& telemetry, Samples& out) {
  out.Gauge("sluice_step", "Steps applied; outside sync mode, those of the slowest trainer.",
            status.step());
  out.Gauge("sluice_job_failed", "1 once the job has failed.", !status.failure().empty());
  out.Histogram("sluice_update_duration_seconds",
                "Applying a step's gradients; outside sync mode, a push's.", telemetry.updates());
  out.Counter("sluice_streamed_steps_total", "Steps worked out while their gradients arrived.",
              telemetry.streamed_steps().load());
  std::array<int, TrainerStatus::State_ARRAYSIZE> in_state = {};
  uint64_t fastest = status.step();
  for (const TrainerStatus& trainer : status.trainers()) {
    ++in_state[trainer.state()];
    if (trainer.state() != TrainerStatus::FINISHED && trainer.state() != TrainerStatus::LOST) {
      fastest = std::max(fastest, trainer.steps());
    }
  }
  out.Gauge("sluice_staleness_steps", "How far the fastest running trainer leads the step.",
            fastest - status.step());
  for (int state = 0; state < in_state.size(); ++state) {
    out.Gauge("sluice_trainers", "Trainers in each state.", in_state[state],
              {{"state", StateWord(static_cast<TrainerStatus::State>(state))}});
  }
}

void AddCheckpointSamples(const v1::ServerStatus::Checkpoints& checkpoints, Samples& out) {
  out.Counter("sluice_checkpoints_written_total", "Saves that reached the disk.",
              checkpoints.written());
  out.Counter("sluice_checkpoints_failed_total", "Saves that failed.", checkpoints.failed());
  if (!checkpoints.has_age_ms()) return;
  out.Gauge("sluice_checkpoint_age_seconds", "Time since the newest checkpoint.",
            SecondsOf(checkpoints.age_ms()));
  out.Gauge("sluice_checkpoint_step", "The step of the newest checkpoint.", checkpoints.step());
  out.Gauge("sluice_checkpoint_bytes", "This server's share of it.", checkpoints.bytes());
  out.Gauge("sluice_checkpoint_write_seconds", "How long that took to write.",
            SecondsOf(checkpoints.write_ms()));
}

void AddClusterSamples(const v1::ServerStatus::Cluster& cluster, Samples& out) {
  const v1::ClusterMap& map = cluster.map();
  const ClusterSummary summary = Summarize(map);
  out.Gauge("sluice_cluster_epoch", "The newest map that this server knows.", map.epoch());
  out.Gauge("sluice_cluster_backups", "The backups that each shard should have.", map.backups());
  out.Gauge("sluice_cluster_shards_without_backup", "Of a table's 256.",
            summary.shards_without_backup);
  out.Gauge("sluice_cluster_moves", "Partitions that are being copied or handed over.",
            summary.moves);
  out.Gauge("sluice_cluster_unserved_partitions", "Those with no copy on a running server.",
            summary.unserved);
  out.Gauge("sluice_cluster_servers_down", "Servers that the others have lost.",
            std::ranges::count(map.servers(), MapServer::DOWN, &MapServer::state));
  out.Gauge("sluice_cluster_arbiter_up", "1 while this server can use the arbiter.",
            cluster.arbiter_error().empty());
  out.Counter("sluice_cluster_copied_bytes_total", "Received to begin new copies.",
              cluster.copied_bytes());
  out.Counter("sluice_cluster_replicated_bytes_total", "Sent to keep copies current.",
              cluster.replicated_bytes());
}

class MetricsPage {
 public:
  MetricsPage(ServerResources& resources, std::function<v1::ServerStatus()> status)
      : resources_(resources), status_(std::move(status)) {}

  std::string operator()() {
    const v1::ServerStatus status = status_();
    Samples out;
    AddServerSamples(status, out);
    AddRequestSamples(resources_.telemetry, out);
    AddMemorySamples(status, resources_.budget, out);
    if (!status.trainers().empty()) AddJobSamples(status, resources_.telemetry, out);
    for (const TrainerStatus& trainer : status.trainers()) {
      if (trainer.rank() < kRanksWithMetrics) AddTrainerSamples(trainer, out);
    }
    if (status.has_checkpoints()) AddCheckpointSamples(status.checkpoints(), out);
    if (status.has_cluster()) AddClusterSamples(status.cluster(), out);
    return out.Text();
  }

 private:
  void AddTrainerSamples(const TrainerStatus& trainer, Samples& out) {
    const Labels rank = {{"rank", Cat(trainer.rank())}};
    out.Gauge("sluice_trainer_steps", "Steps that a trainer has ended.", trainer.steps(), rank);
    out.Gauge("sluice_trainer_silent_seconds", "Time since it was last heard.",
              SecondsOf(trainer.silent_ms()), rank);
    out.Gauge("sluice_trainer_holding_up", "1 while others wait for it.", trainer.holding_up(),
              rank);
    uint64_t& waited = most_waited_ms_[trainer.rank()];
    waited = std::max(waited, trainer.waited_ms());
    out.Counter("sluice_trainer_waited_seconds_total", "Time that it has waited for others.",
                SecondsOf(waited), rank);
    out.Counter("sluice_trainer_held_up_seconds_total", "Time that others waited for it alone.",
                SecondsOf(trainer.held_up_ms()), rank);
  }

  ServerResources& resources_;
  std::function<v1::ServerStatus()> status_;
  // A wait that is cut short leaves the status's total, but a counter must never fall.
  std::map<int, uint64_t> most_waited_ms_;
};

}  // namespace

std::function<std::string()> MetricsOf(ServerResources& resources,
                                       std::function<v1::ServerStatus()> status) {
  return MetricsPage(resources, std::move(status));
}

}  // namespace sluice
