#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/rendezvous.pb.h"

// Which ranks may form a ring, and how they are arranged in it.
namespace sluice {

// These messages have released names in rendezvous.proto.

// What a rank says about itself when it joins a ring.
using RingJoin = v1::MeetRequest::Join;
// What rank 0 passes to every rank: where to send heartbeats, and the NCCL id.
using BootstrapInfo = v1::Invitation;
// A rank's group within the ring, and the facts from which it chooses its back end.
using RankAssignment = v1::Seat;

inline constexpr int kMaxWorld = 1 << 16;

// Returns a name for errors, such as `ring 0 of job "a", generation 2`.
std::string RingName(const RingJoin& join);

// Returns whether the rank can use NCCL, which needs its places to be all GPUs, and all different.
bool SuitsNccl(const RingJoin& join);

absl::Status CheckJoin(const RingJoin& join);
absl::Status CheckJoinsAgree(const RingJoin& first, const RingJoin& second);

// Takes every rank's join in rank order, and returns each rank's assignment. Fails if two places
// use one GPU without both having set share_gpu.
absl::StatusOr<std::vector<RankAssignment>> AssignRanks(const std::vector<const RingJoin*>& joins);

}  // namespace sluice
