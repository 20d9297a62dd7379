#include "server/cluster/merged_status.h"

#include <algorithm>
#include <map>

namespace sluice {
namespace {

void MergeCheckpoints(const v1::ServerStatus::Checkpoints& one,
                      v1::ServerStatus::Checkpoints& all) {
  all.set_bytes(all.bytes() + one.bytes());
  all.set_write_ms(std::max(all.write_ms(), one.write_ms()));
  all.set_written(all.written() + one.written());
  all.set_failed(all.failed() + one.failed());
  if (!one.error().empty()) all.set_error(one.error());
  if (!one.has_age_ms()) return;
  all.set_step(all.has_age_ms() ? std::min(all.step(), one.step()) : one.step());
  all.set_age_ms(std::max(all.age_ms(), one.age_ms()));
}

}  // namespace

v1::ServerStatus MergeStatus(v1::ServerStatus server,
                             std::span<const v1::ServerStatus> partitions) {
  if (partitions.empty()) return server;
  const v1::ServerStatus& slowest =
      *std::ranges::min_element(partitions, {}, &v1::ServerStatus::step);
  server.set_mode(slowest.mode());
  server.set_step(slowest.step());
  *server.mutable_trainers() = slowest.trainers();
  server.set_clients(slowest.clients());
  std::map<std::string, v1::ServerStatus::Table> tables;
  for (const v1::ServerStatus& partition : partitions) {
    if (!partition.failure().empty()) server.set_failure(partition.failure());
    server.set_waiting_requests(server.waiting_requests() + partition.waiting_requests());
    server.set_remembered_calls(server.remembered_calls() + partition.remembered_calls());
    if (partition.has_checkpoints())
      MergeCheckpoints(partition.checkpoints(), *server.mutable_checkpoints());
    for (const v1::ServerStatus::Table& part : partition.tables()) {
      v1::ServerStatus::Table& table = tables[part.name()];
      table.set_name(part.name());
      table.set_rows(table.rows() + part.rows());
      table.set_bytes(table.bytes() + part.bytes());
    }
  }
  for (auto& [name, table] : tables) *server.add_tables() = std::move(table);
  return server;
}

}  // namespace sluice
