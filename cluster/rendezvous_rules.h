#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/rendezvous.pb.h"

// Which ranks may form a ring, and how they are arranged in it.
namespace sluice {

using RingJoin = v1::MeetRequest::Join;

inline constexpr int kMaxWorld = 1 << 16;

// Such as `ring 0 of job "a", generation 2`.
std::string RingName(const RingJoin& join);

// NCCL takes a rank whose places are all GPUs, and all different.
bool SuitsNccl(const RingJoin& join);

absl::Status CheckJoin(const RingJoin& join);
absl::Status CheckJoinsAgree(const RingJoin& first, const RingJoin& second);

// The seat of each rank, from every rank's join in rank order. Refuses a GPU shared unasked.
absl::StatusOr<std::vector<v1::Seat>> AssignSeats(const std::vector<const RingJoin*>& joins);

}  // namespace sluice
