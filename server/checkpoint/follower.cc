#include "server/checkpoint/follower.h"

#include "core/log.h"
#include "core/status.h"

namespace sluice::checkpoint {

Follower::Identity Follower::Identify(const FileNames& files) const {
  Identity identity = {files, {}};
  for (const FileName& file : files) identity.second.push_back(folder_.ModifiedAt(file));
  return identity;
}

void Follower::Poll() {
  const ServerIndex server = restorer_.loaded_index();
  if (!server.known()) return;
  if (const FileNames origin = restorer_.origin(); origin != origin_) tried_ = Identify(origin);
  const absl::Status status = MoveToNewest(server);
  origin_ = restorer_.origin();
  if (!status.ok() && status != logged_) {
    LogWarning(Cat("cannot move to the newest checkpoint: ", status.message()));
  }
  logged_ = status;
}

absl::Status Follower::MoveToNewest(ServerIndex server) {
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  ASSIGN_OR_RETURN(const FileNames files, catalog.Newest(server));
  Identity newest = Identify(files);
  if (files.empty() || newest == tried_) return absl::OkStatus();
  const absl::Status status = MoveTo(files, server);
  // A file that is gone was pruned since the scan, so there is a newer one.
  if (absl::IsNotFound(status)) return absl::OkStatus();
  tried_ = std::move(newest);
  return status;
}

absl::Status Follower::MoveTo(const FileNames& files, ServerIndex server) {
  const auto read = [&](const FileNames& which) {
    return ReadCheckpoint(folder_, which, server, budget_, OnDamage::kLeave);
  };
  absl::StatusOr<Restored> beside = ResourceExhausted("");
  // Reads need room too while both checkpoints are in memory.
  if (budget_.used() < budget_.limit() / 8 * 3) beside = read(files);
  if (beside.ok()) return restorer_.Load(server, 0, [&] { return std::move(beside); });
  if (!absl::IsResourceExhausted(beside.status())) return beside.status();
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
