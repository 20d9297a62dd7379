#include "server/checkpoint/follower.h"

#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "server/checkpoint/summary.h"

namespace sluice::checkpoint {

Follower::Identity Follower::Identify(const FileNames& files) const {
  Identity identity = {files, {}};
  for (const FileName& file : files) identity.second.push_back(folder_.ModifiedAt(file));
  return identity;
}

void Follower::Poll() {
  const ServerIndex server = restorer_.loaded_index();
  if (!server.known()) return;
  NoteOrigin();
  absl::Status status = MoveToNewest(server);
  const bool moved = NoteOrigin();
  if (status.ok() && !moved) return;
  status = Annotate(status, "cannot move to the newest checkpoint");
  MutexLock lock(mutex_);
  if (std::exchange(error_, status) != status && !status.ok())
    LogWarning(std::string(status.message()));
}

bool Follower::NoteOrigin() {
  const FileNames origin = restorer_.origin();
  if (origin == origin_) return false;
  origin_ = origin;
  tried_ = Identify(origin);
  weight_ = WeightOf(origin);
  return true;
}

uint64_t Follower::WeightOf(const FileNames& files) const {
  constexpr uint64_t kIndexBytesOfRow = 28;
  uint64_t bytes = 0;
  for (const FileName& file : files) {
    const absl::StatusOr<CheckpointSummary> summary = SummarizeCheckpoint(folder_.PathOf(file));
    if (!summary.ok()) return 0;
    for (const auto& [name, item] : summary->variables) {
      bytes += ByteSize(item.dtype, item.dims).value_or(0);
      if (item.kind == VariableKind::kSelectedRows) bytes += kIndexBytesOfRow * RowCount(item.dims);
    }
  }
  return bytes;
}

absl::Status Follower::CheckFitsAlone(const FileNames& files) const {
  const uint64_t weight = WeightOf(files);
  if (weight_ == 0 || weight <= weight_) return absl::OkStatus();
  // A small model says little about the memory for each of its bytes.
  const double each = std::min(1.25, static_cast<double>(budget_.used()) / weight_);
  const auto needed = static_cast<uint64_t>(budget_.used() + each * (weight - weight_));
  if (needed <= budget_.limit() / 8 * 7) return absl::OkStatus();
  return ResourceExhausted(folder_.PathOf(files[0]), " needs about ", FormatBytes(needed),
                           " of this server's ", FormatBytes(budget_.limit()),
                           "; raise --max-memory or add servers");
}

absl::Status Follower::MoveToNewest(ServerIndex server) {
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  ASSIGN_OR_RETURN(const FileNames files, catalog.Newest(server));
  Identity newest = Identify(files);
  if (files.empty() || newest == tried_) return absl::OkStatus();
  absl::Status status = MoveTo(files, server);
  // A file that is gone was pruned since the scan, so there is a newer one.
  if (absl::IsNotFound(status)) return absl::OkStatus();
  tried_ = std::move(newest);
  return status;
}

absl::Status Follower::MoveTo(const FileNames& files, ServerIndex server) {
  const auto read = [&](const FileNames& which) {
    return ReadCheckpoint(folder_, which, server, budget_, OnDamage::kLeaveTogether,
                          LoadWeightsOnly);
  };
  absl::StatusOr<Restored> beside = ResourceExhausted("");
  // Reads need room too while both checkpoints are in memory.
  if (budget_.used() < budget_.limit() / 8 * 3) beside = read(files);
  if (beside.ok()) return restorer_.Load(server, 0, [&] { return std::move(beside); });
  if (!absl::IsResourceExhausted(beside.status())) return beside.status();
  RETURN_IF_ERROR(CheckFitsAlone(files));
  LogWarning("memory is too short for two checkpoints, so reads wait until the newer is loaded");
  const FileNames before = restorer_.origin();
  absl::Status status;
  RETURN_IF_ERROR(restorer_.Load(server, 0, [&] {
    absl::StatusOr<Restored> restored = read(files);
    status = restored.status();
    return restored.ok() ? std::move(restored) : read(before);
  }));
  return status;
}

}  // namespace sluice::checkpoint
