#include "server/cluster/map_keeper.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr absl::Duration kLookAtMapEvery = absl::Milliseconds(50);
// Other servers pass their maps on at once. Reading is for a server that hears from none of them.
constexpr absl::Duration kReadArbiterEvery = absl::Seconds(1);
constexpr absl::Duration kPauseAfterArbiterError = absl::Milliseconds(200);
// Whoever asks for a resize asks again until the map shows it.
constexpr absl::Duration kLifeOfResize = absl::Seconds(2);
constexpr size_t kMostResizes = 256;

bool AreSame(const v1::ClusterMap& a, const v1::ClusterMap& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

}  // namespace

absl::Status MapKeeper::Join(const MapServer& self) {
  self_ = self.id();
  // The arbiter may be starting at the same time.
  const Deadline deadline = After(options_.heartbeat_timeout);
  for (bool warned = false; FindServer(*watch_.map(), self_) == nullptr;) {
    const absl::Status status = TryToJoin(self);
    if (status.ok()) continue;
    if (!absl::IsUnavailable(status) || Clock::now() >= deadline)
      return Annotate(status, "cannot join the cluster");
    if (!std::exchange(warned, true))
      LogWarning(Cat("waiting for the arbiter: ", status.message()));
    absl::SleepFor(kPauseAfterArbiterError);
  }
  thread_ = std::thread([this] { Work(); });
  return absl::OkStatus();
}

absl::Status MapKeeper::TryToJoin(const MapServer& self) {
  ASSIGN_OR_RETURN(v1::ClusterMap next, arbiter_->Read());
  watch_.Adopt(next);
  if (FindServer(next, self_) != nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(CheckSettings(next, self));
  if (next.epoch() == 0) next.set_id(RandomId());
  next.set_epoch(next.epoch() + 1);
  next.set_backups(options_.backups);
  next.set_failover_timeout_ms(absl::ToInt64Milliseconds(options_.failover_timeout));
  planner::Register(next, self);
  return Exchange(&next);
}

// A server that does not answer may be left over from a job that had other flags.
absl::Status MapKeeper::CheckSettings(const v1::ClusterMap& map, const MapServer& self) const {
  const Deadline deadline = After(options_.failover_timeout);
  for (const MapServer& other : map.servers()) {
    if (other.settings() == self.settings() || other.address() == self.address()) continue;
    if (other.state() == MapServer::STOPPED) continue;
    while (!watch_.IsLinkedTo(other) && Clock::now() < deadline)
      absl::SleepFor(absl::Milliseconds(5));
    if (!watch_.IsLinkedTo(other)) continue;
    return FailedPrecondition(
        "server ", other.address(), " runs with ", other.settings(), ", and this one with ",
        self.settings(), "; give a job's servers the same flags, and each job its own --cluster");
  }
  return absl::OkStatus();
}

void MapKeeper::Stop() {
  {
    MutexLock lock(mutex_);
    stopped_ = true;
    changed_.NotifyOne();
  }
  if (thread_.joinable()) thread_.join();
}

void MapKeeper::Wake() {
  MutexLock lock(mutex_);
  woken_ = true;
  changed_.NotifyOne();
}

void MapKeeper::OfferAsFounder(uint32_t founders) {
  {
    MutexLock lock(mutex_);
    wishes_.founders = founders;
  }
  Wake();
}

absl::Status MapKeeper::Resize(const v1::Resize& resize) {
  v1::ClusterMap trial = *watch_.map();
  RETURN_IF_ERROR(planner::Resize(trial, resize));
  {
    MutexLock lock(mutex_);
    std::erase_if(wishes_.resizes,
                  [&](const auto& wish) { return wish.first.server() == resize.server(); });
    if (wishes_.resizes.size() < kMostResizes)
      wishes_.resizes.emplace_back(resize, After(kLifeOfResize));
  }
  Wake();
  return absl::OkStatus();
}

void MapKeeper::AnnounceStop(MapServer::State state, bool job_ended) {
  {
    MutexLock lock(mutex_);
    wishes_.state = state;
    wishes_.job_ended |= job_ended;
  }
  Wake();
}

absl::Status MapKeeper::arbiter_error() const {
  MutexLock lock(mutex_);
  return arbiter_error_;
}

v1::ClusterMap MapKeeper::WorkOutNext(const v1::ClusterMap& map) {
  v1::ClusterMap next = map;
  const auto self = std::ranges::find(*next.mutable_servers(), self_, &MapServer::id);
  if (self == next.mutable_servers()->end()) return next;
  {
    MutexLock lock(mutex_);
    if (wishes_.state) self->set_state(*wishes_.state);
    if (wishes_.job_ended) next.set_ended(true);
    if (next.partitions().empty() && options_.server_count == 0)
      self->set_founders(wishes_.founders);
    // One that the map shows already must not undo a later one, which another server has taken.
    std::erase_if(wishes_.resizes, [&](const auto& wish) {
      const v1::ClusterMap before = next;
      return Clock::now() > wish.second || !planner::Resize(next, wish.first).ok() ||
             AreSame(before, next);
    });
  }
  failures_.UpdateStates(next, *self);
  // A backup's link may be silent while its server is not.
  const absl::Duration patience =
      failures_.may_blame() ? 4 * options_.failover_timeout : absl::InfiniteDuration();
  planner::Plan(next, self_, report_(patience), options_.partitions);
  return next;
}

absl::Status MapKeeper::Exchange(const v1::ClusterMap* next) {
  if (next != nullptr) RETURN_IF_ERROR(arbiter_->Propose(*next));
  const MapPtr known = watch_.map();
  ASSIGN_OR_RETURN(const v1::ClusterMap newest, arbiter_->Read());
  // Writing an older map back could give two servers the same epoch.
  if (known->epoch() != 0 && (newest.id() != known->id() || newest.epoch() < known->epoch())) {
    return DataLoss(options_.cluster, " has lost this cluster's map of epoch ", known->epoch(),
                    "; no server can fail, come or go until the job is restarted");
  }
  watch_.Adopt(newest);
  return absl::OkStatus();
}

void MapKeeper::Work() {
  for (Deadline next_read = After(kReadArbiterEvery);;) {
    const MapPtr map = watch_.map();
    v1::ClusterMap next = WorkOutNext(*map);
    const bool proposes = !AreSame(*map, next);
    next.set_epoch(map->epoch() + 1);
    std::optional<absl::Status> status;
    if (proposes || Clock::now() >= next_read) {
      status = Exchange(proposes ? &next : nullptr);
      next_read = After(kReadArbiterEvery);
    }
    MutexLock lock(mutex_);
    if (status && status->ok() != arbiter_error_.ok()) {
      status->ok()
          ? LogInfo("the arbiter answers again")
          : LogWarning(Cat("the job goes on, but failover must wait: ", status->message()));
    }
    if (status) arbiter_error_ = *status;
    const bool failed = status && !status->ok();
    const Deadline until = After(failed ? kPauseAfterArbiterError : kLookAtMapEvery);
    while ((!woken_ || failed) && !stopped_ && changed_.WaitUntil(mutex_, until)) {
    }
    if (stopped_) return;
    woken_ = false;
  }
}

}  // namespace sluice
