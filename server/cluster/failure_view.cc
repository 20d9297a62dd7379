#include "server/cluster/failure_view.h"

#include <algorithm>
#include <array>

namespace sluice {

void FailureView::Extend(Streak& streak) const {
  const Clock::time_point now = Clock::now();
  streak = {IsRecent(streak.last) ? streak.since : now, now};
}

void FailureView::NoteRunning() {
  MutexLock lock(mutex_);
  Extend(running_);
  std::erase_if(last_calls_, [this](const auto& call) { return !IsRecent(call.second); });
}

void FailureView::NoteHeard(uint64_t server) {
  MutexLock lock(mutex_);
  Extend(heard_);
  last_calls_[server] = heard_.last;
}

// After a pause or a cut of its own, the server gives the others' heartbeats time to come again.
bool FailureView::may_blame() const {
  MutexLock lock(mutex_);
  return std::ranges::all_of(std::array{running_, heard_}, [this](const Streak& streak) {
    return IsRecent(streak.last) && Since(streak.since) > timeout_;
  });
}

bool FailureView::Answers(const MapServer& server) const {
  return watch_.IsLinkedTo(server) && watch_.SilenceOf(server) < timeout_ / 2;
}

bool FailureView::Calls(const MapServer& server) const {
  MutexLock lock(mutex_);
  return last_calls_.contains(server.id());
}

void FailureView::UpdateStates(v1::ClusterMap& map, MapServer& self) const {
  std::vector<MapServer*> others;
  for (MapServer& server : *map.mutable_servers()) {
    if (&server != &self && server.state() == MapServer::UP) others.push_back(&server);
  }
  const auto is_in_touch = [this](const MapServer* other) {
    return Answers(*other) && Calls(*other);
  };
  if (self.state() == MapServer::DOWN && std::ranges::all_of(others, is_in_touch))
    self.set_state(MapServer::UP);
  const bool is_bystander = self.role() == MapServer::SPARE && !map.partitions().empty();
  if (self.state() != MapServer::UP || is_bystander || !may_blame()) return;

  const size_t answering =
      std::erase_if(others, [this](MapServer* other) { return Answers(*other); });
  absl::Duration shortest = absl::InfiniteDuration();
  absl::Duration longest;
  for (const MapServer* server : others) {
    shortest = std::min(shortest, watch_.SilenceOf(*server));
    longest = std::max(longest, watch_.SilenceOf(*server));
  }
  // If none of several answers, those can probably hear each other, and should decide first.
  const absl::Duration patience = answering == 0 && others.size() > 1 ? 3 * timeout_ : timeout_;
  // Those that fail at nearly the same time are marked together, so that none takes over from
  // another.
  if (shortest <= patience && longest <= 2 * patience) return;
  for (MapServer* server : others) {
    if (watch_.SilenceOf(*server) > patience) server->set_state(MapServer::DOWN);
  }
}

}  // namespace sluice
