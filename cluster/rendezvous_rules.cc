#include "cluster/rendezvous_rules.h"

#include <map>
#include <set>
#include <utility>

#include "core/loopback.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr size_t kMaxJoinBytes = 16 * kKiB;
// Fits an IPv6 address with its zone. One rank's address is copied into every rank's assignment.
constexpr size_t kMaxAddressBytes = 64;

absl::Status CheckGpusAreNotShared(const std::vector<const RingJoin*>& joins) {
  std::map<std::string, const RingJoin*> users;
  for (const RingJoin* join : joins) {
    for (const std::string& gpu : join->gpus()) {
      const auto [user, fresh] = users.emplace(gpu, join);
      if (fresh || (join->share_gpu() && user->second->share_gpu())) continue;
      const std::string who = user->second == join
                                  ? Cat("two places of rank ", join->rank())
                                  : Cat("rank ", user->second->rank(), " and rank ", join->rank());
      return InvalidArgument(who, " both use GPU ", Quote(gpu), " on ", Quote(join->node()),
                             "; give each its own GPU, or set share_gpu (--share-gpu) on both to "
                             "try things out");
    }
  }
  return absl::OkStatus();
}

// See Seat.outside_address in rendezvous.proto.
std::string OutsideAddress(const std::vector<const RingJoin*>& joins) {
  std::string outside;
  bool any_loopback = false;
  for (const RingJoin* join : joins) {
    // A rank that gives no address is of a release that cannot move.
    if (join->address().empty()) return "";
    if (IsLoopbackHost(join->address())) {
      any_loopback = true;
    } else if (outside.empty()) {
      outside = join->address();
    }
  }
  return any_loopback ? outside : "";
}

}  // namespace

std::string RingName(const RingJoin& join) {
  return Cat("ring ", join.ring(), " of job ", Quote(join.job()), ", generation ",
             join.generation());
}

bool SuitsNccl(const RingJoin& join) {
  return std::set<std::string>(join.gpus().begin(), join.gpus().end()).size() == join.places();
}

absl::Status CheckJoin(const RingJoin& join) {
  if (join.world() < 1 || join.world() > kMaxWorld) {
    return InvalidArgument("rank ", join.rank(), " has world size ", join.world(),
                           ", which must be from 1 to ", kMaxWorld);
  }
  if (join.rank() < 0 || join.rank() >= join.world()) {
    return InvalidArgument("rank ", join.rank(), " is outside a world of ", join.world());
  }
  if (join.places() < 1 || join.gpus_size() > join.places()) {
    return InvalidArgument("rank ", join.rank(), " has ", join.places(), " places and ",
                           join.gpus_size(), " GPUs");
  }
  if (join.address().size() > kMaxAddressBytes) {
    return InvalidArgument("the address of rank ", join.rank(), " takes more than ",
                           kMaxAddressBytes, " bytes; give a numeric one");
  }
  if (join.ByteSizeLong() > kMaxJoinBytes) {
    return InvalidArgument("the job, node and GPU names of rank ", join.rank(), " take more than ",
                           FormatBytes(kMaxJoinBytes));
  }
  return absl::OkStatus();
}

absl::Status CheckJoinsAgree(const RingJoin& first, const RingJoin& second) {
  const auto differ = [&](const char* what, int one, int other) {
    return InvalidArgument("rank ", first.rank(), " has ", what, " ", one, ", but rank ",
                           second.rank(), " has ", other);
  };
  if (first.world() != second.world()) return differ("world size", first.world(), second.world());
  if (first.endpoints_hash() != second.endpoints_hash()) {
    return InvalidArgument("rank ", first.rank(), " on ", Quote(first.node()), " and rank ",
                           second.rank(), " on ", Quote(second.node()),
                           " list different endpoints, or the same in another order");
  }
  if (first.places() != second.places()) {
    return differ("a place count of", first.places(), second.places());
  }
  if (first.heterogeneous() != second.heterogeneous()) {
    return differ("heterogeneous set to", first.heterogeneous(), second.heterogeneous());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<RankAssignment>> AssignRanks(const std::vector<const RingJoin*>& joins) {
  RETURN_IF_ERROR(CheckGpusAreNotShared(joins));
  std::vector<RankAssignment> assignments(joins.size());
  std::map<std::pair<std::string, bool>, int> groups;
  std::vector<int> sizes;
  bool all_nccl = true;
  bool any_gpu = false;
  for (const RingJoin* join : joins) {
    const bool nccl = SuitsNccl(*join);
    all_nccl = all_nccl && nccl;
    any_gpu = any_gpu || !join->gpus().empty();
    const int group = groups.emplace(std::pair(join->node(), nccl), groups.size()).first->second;
    sizes.resize(groups.size());
    RankAssignment& assignment = assignments[join->rank()];
    assignment.set_group(group);
    assignment.set_group_rank(sizes[group]++);
    assignment.set_group_nccl(nccl);
  }
  const std::string outside_address = OutsideAddress(joins);
  for (RankAssignment& assignment : assignments) {
    assignment.set_outside_address(outside_address);
    assignment.set_all_nccl(all_nccl);
    assignment.set_any_gpu(any_gpu);
    assignment.set_groups(static_cast<int>(sizes.size()));
    assignment.set_group_size(sizes[assignment.group()]);
  }
  return assignments;
}

}  // namespace sluice
