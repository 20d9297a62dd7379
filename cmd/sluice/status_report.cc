#include "cmd/sluice/status_report.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/cluster_map.h"
#include "transport/messages/status_words.h"

namespace sluice {
namespace {

using StatusObject = nlohmann::ordered_json;
using TrainerReport = v1::ServerStatus::Trainer;

std::string MillisText(uint64_t millis) { return FormatSeconds(absl::Milliseconds(millis)); }
double InSeconds(uint64_t millis) { return static_cast<double>(millis) / 1e3; }

// Computes rates from two reports of one server.
class Rates {
 public:
  Rates(const v1::ServerStatus& now, const v1::ServerStatus& before) : now_(now), before_(before) {}

  std::string OfServer() const {
    const auto bytes = [&](uint64_t to, uint64_t from) {
      return FormatBytes(static_cast<uint64_t>(PerSecond(to, from)));
    };
    const std::string steps =
        absl::StrFormat("%.1f steps/s, ", PerSecond(now_.step(), before_.step()));
    return Cat("  now: ", now_.trainers().empty() ? "" : steps,
               bytes(now_.received_bytes(), before_.received_bytes()), "/s in, ",
               bytes(now_.sent_bytes(), before_.sent_bytes()), "/s out\n");
  }

  std::string OfTrainer(int index) const {
    if (now_.trainers_size() != before_.trainers_size()) return "";
    const double share =
        PerSecond(now_.trainers(index).waited_ms(), before_.trainers(index).waited_ms()) / 1e3;
    return absl::StrFormat(" (now %.0f%%)", std::min(share, 1.0) * 100);
  }

 private:
  double PerSecond(uint64_t to, uint64_t from) const {
    return static_cast<double>(to - std::min(from, to)) /
           InSeconds(now_.uptime_ms() - before_.uptime_ms());
  }

  const v1::ServerStatus& now_;
  const v1::ServerStatus& before_;
};

std::string CheckpointText(const v1::ServerStatus::Checkpoints& saved) {
  std::string text = "  checkpoint: none yet\n";
  if (saved.has_age_ms()) {
    text = Cat("  checkpoint: step ", saved.step(), ", ", MillisText(saved.age_ms()), " ago, ",
               FormatBytes(saved.bytes()), "\n");
  }
  return saved.error().empty() ? text : Cat(text, "  the last save failed: ", saved.error(), "\n");
}

std::string TrainerText(const TrainerReport& trainer, const std::string& rate) {
  std::string text = Cat("  trainer ", trainer.rank(), "  ", StateWord(trainer.state()));
  if (trainer.state() != TrainerReport::ABSENT) {
    text += Cat(", ", trainer.steps(), " steps, heard ", MillisText(trainer.silent_ms()),
                " ago, waited ", MillisText(trainer.waited_ms()), rate, ", held up ",
                MillisText(trainer.held_up_ms()));
  }
  if (!trainer.address().empty()) text += ", from " + trainer.address();
  return text + (trainer.holding_up() ? "  <- holding up the step\n" : "\n");
}

std::string LinkText(const v1::ServerStatus::Link& link) {
  std::map<std::string, int> counts;
  for (const std::string& kind : link.channels()) ++counts[kind];
  std::string text =
      Cat("  client ", link.address(), link.has_rank() ? Cat(" (rank ", link.rank(), ")") : "");
  const char* separator = "  ";
  for (const auto& [kind, count] : counts)
    text += Cat(std::exchange(separator, ", "), kind, " on ", count,
                count == 1 ? " channel" : " channels");
  return text + "\n";
}

std::string ServerText(const v1::ServerStatus& status, const std::optional<Rates>& rates) {
  std::string text = ModeWord(status);
  if (!status.trainers().empty()) text += Cat(", step ", status.step());
  text +=
      Cat(", ", FormatBytes(status.memory_bytes()), " of ",
          FormatBytes(status.memory_limit_bytes()), ", up ", MillisText(status.uptime_ms()), "\n");
  if (rates) text += rates->OfServer();
  if (!status.failure().empty()) text += Cat("  failed: ", status.failure(), "\n");
  if (status.has_checkpoints()) text += CheckpointText(status.checkpoints());
  for (const v1::ServerStatus::Table& table : status.tables()) {
    text += Cat("  table ", Quote(table.name()), "  ", table.rows(), " rows, ",
                FormatBytes(table.bytes()), "\n");
  }
  for (int i = 0; i < status.trainers_size(); ++i) {
    text += TrainerText(status.trainers(i), rates ? rates->OfTrainer(i) : "");
  }
  for (const v1::ServerStatus::Link& link : status.links()) text += LinkText(link);
  return text;
}

StatusObject TextOrNull(const std::string& text) {
  return text.empty() ? StatusObject() : StatusObject(text);
}

StatusObject CheckpointsObject(const v1::ServerStatus::Checkpoints& saved) {
  StatusObject last;
  if (saved.has_age_ms()) {
    last = {{"step", saved.step()},
            {"age_seconds", InSeconds(saved.age_ms())},
            {"bytes", saved.bytes()},
            {"write_seconds", InSeconds(saved.write_ms())}};
  }
  return {{"written", saved.written()},
          {"failed", saved.failed()},
          {"error", TextOrNull(saved.error())},
          {"last", last}};
}

// What the map says of one server.
struct ServerShare {
  ServerShare(const v1::ClusterMap& map, const MapServer& server)
      : role(absl::AsciiStrToLower(MapServer::Role_Name(server.role()))),
        state(absl::AsciiStrToLower(MapServer::State_Name(server.state()))) {
    for (const MapPartition& partition : map.partitions()) {
      for (const MapCopy& copy : partition.copies()) {
        if (copy.server() != server.id()) continue;
        ++(copy.id() == partition.copies(0).id() ? primaries : copy.in_sync() ? backups : incoming);
      }
    }
  }

  std::string role;
  std::string state;
  int primaries = 0;
  int backups = 0;
  int incoming = 0;
};

std::string LastCopyError(const v1::ClusterMap& map) {
  for (const MapPartition& partition : map.partitions()) {
    if (IsMoving(partition) && !partition.error().empty()) return partition.error();
  }
  return "";
}

StatusObject ClusterObject(const v1::ServerStatus::Cluster& cluster) {
  const v1::ClusterMap& map = cluster.map();
  auto servers = StatusObject::array();
  for (const MapServer& server : map.servers()) {
    const ServerShare share(map, server);
    servers.push_back({{"address", server.address()},
                       {"role", share.role},
                       {"state", share.state},
                       {"primaries", share.primaries},
                       {"backups", share.backups},
                       {"incoming", share.incoming}});
  }
  const ClusterSummary summary = Summarize(map);
  return {{"epoch", map.epoch()},
          {"partitions", map.partitions_size()},
          {"backups", map.backups()},
          {"shards_without_backup", summary.shards_without_backup},
          {"moves", summary.moves},
          {"unserved_partitions", summary.unserved},
          {"arbiter_error", TextOrNull(cluster.arbiter_error())},
          {"copy_error", TextOrNull(LastCopyError(map))},
          {"copied_bytes", cluster.copied_bytes()},
          {"replicated_bytes", cluster.replicated_bytes()},
          {"servers", servers}};
}

StatusObject ServerObject(const v1::ServerStatus& status) {
  auto tables = StatusObject::array();
  for (const v1::ServerStatus::Table& table : status.tables()) {
    tables.push_back({{"name", table.name()}, {"rows", table.rows()}, {"bytes", table.bytes()}});
  }
  auto trainers = StatusObject::array();
  for (const TrainerReport& trainer : status.trainers()) {
    trainers.push_back({{"rank", trainer.rank()},
                        {"address", TextOrNull(trainer.address())},
                        {"state", StateWord(trainer.state())},
                        {"steps", trainer.steps()},
                        {"silent_seconds", InSeconds(trainer.silent_ms())},
                        {"waited_seconds", InSeconds(trainer.waited_ms())},
                        {"held_up_seconds", InSeconds(trainer.held_up_ms())},
                        {"holding_up", trainer.holding_up()}});
  }
  auto clients = StatusObject::array();
  for (const v1::ServerStatus::Link& link : status.links()) {
    clients.push_back({{"address", link.address()},
                       {"rank", link.has_rank() ? StatusObject(link.rank()) : StatusObject()},
                       {"channels", std::vector(link.channels().begin(), link.channels().end())}});
  }
  return {{"mode", ModeWord(status)},
          {"step", status.step()},
          {"failure", TextOrNull(status.failure())},
          {"uptime_seconds", InSeconds(status.uptime_ms())},
          {"memory_bytes", status.memory_bytes()},
          {"memory_limit_bytes", status.memory_limit_bytes()},
          {"received_bytes", status.received_bytes()},
          {"sent_bytes", status.sent_bytes()},
          {"checkpoints",
           status.has_checkpoints() ? CheckpointsObject(status.checkpoints()) : StatusObject()},
          {"tables", tables},
          {"trainers", trainers},
          {"clients", clients},
          {"cluster", status.has_cluster() ? ClusterObject(status.cluster()) : StatusObject()}};
}

const char* ServerState(const absl::Status& answer) {
  return answer.ok() ? "up" : IsDown(answer) ? "down" : "refused";
}

}  // namespace

bool IsDown(const absl::Status& why) {
  return absl::IsUnavailable(why) || absl::IsDeadlineExceeded(why);
}

std::string ClusterText(const v1::ServerStatus::Cluster& cluster) {
  const v1::ClusterMap& map = cluster.map();
  const ClusterSummary summary = Summarize(map);
  std::string text = Cat("cluster  epoch ", map.epoch(), ", ");
  text += map.partitions().empty()
              ? "not formed yet\n"
              : Cat(map.partitions_size(), " partitions, ", summary.shards_without_backup,
                    " shards with no backup, ", summary.moves, " moves under way\n");
  if (summary.unserved > 0)
    text += Cat("  ", summary.unserved, " partitions have no running server\n");
  if (!cluster.arbiter_error().empty())
    text += Cat("  failover must wait: ", cluster.arbiter_error(), "\n");
  if (const std::string error = LastCopyError(map); !error.empty())
    text += Cat("  a copy failed: ", error, "\n");
  for (const MapServer& server : map.servers()) {
    const ServerShare share(map, server);
    text += Cat("  ", server.address(), "  ", share.role, ", ", share.state, ", ", share.primaries,
                " primaries, ", share.backups, " backups",
                share.incoming > 0 ? Cat(", ", share.incoming, " on their way") : "", "\n");
  }
  return text;
}

std::string StatusText(const std::vector<ServerReport>& reports,
                       const std::vector<ServerReport>& earlier) {
  std::string text;
  const v1::ServerStatus::Cluster* newest = nullptr;
  for (size_t i = 0; i < reports.size(); ++i) {
    const absl::StatusOr<v1::ServerStatus>& status = reports[i].status;
    text += reports[i].server + "  ";
    if (!status.ok()) {
      text += Cat(ServerState(status.status()), ": ", status.status().message(), "\n");
      continue;
    }
    std::optional<Rates> rates;
    if (!earlier.empty() && earlier[i].status.ok() &&
        earlier[i].status->uptime_ms() < status->uptime_ms()) {
      rates.emplace(*status, *earlier[i].status);
    }
    text += ServerText(*status, rates);
    if (status->has_cluster() &&
        (newest == nullptr || newest->map().epoch() < status->cluster().map().epoch()))
      newest = &status->cluster();
  }
  return newest != nullptr ? text + ClusterText(*newest) : text;
}

std::string StatusJson(const std::vector<ServerReport>& reports, bool one_line) {
  auto all = StatusObject::array();
  for (const ServerReport& report : reports) {
    const absl::Status& answer = report.status.status();
    StatusObject entry = {{"server", report.server},
                          {"state", ServerState(answer)},
                          {"error", TextOrNull(std::string(answer.message()))}};
    if (answer.ok()) entry.update(ServerObject(*report.status));
    all.push_back(std::move(entry));
  }
  return all.dump(one_line ? -1 : 2, ' ', false, StatusObject::error_handler_t::replace) + '\n';
}

}  // namespace sluice
