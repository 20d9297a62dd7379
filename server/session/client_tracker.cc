#include "server/session/client_tracker.h"

#include <set>

#include "core/status.h"
#include "server/server_options.h"

namespace sluice {
namespace {

constexpr absl::Duration kSweepEvery = absl::Milliseconds(100);

}  // namespace

absl::StatusOr<v1::Welcome> ClientTracker::Connect(const Caller& caller, const v1::Hello& hello) {
  if (caller.client == 0 || caller.epoch == 0) return InvalidArgument("the client has no id");
  if (engine_.draining) return Unavailable("the server is stopping");
  if (hello.instance() != 0 && hello.instance() != engine_.instance) return ExplainRestart(hello);
  if (IsTrainer(caller.rank, engine_.options)) {
    if (caller.read_only) return PermissionDenied("a read-only token cannot join as a trainer");
    RETURN_IF_ERROR(engine_.monitor.Heard(caller));
  }
  const std::set<uint64_t> unfinished(hello.unfinished().begin(), hello.unfinished().end());
  const absl::StatusOr<uint64_t> known_since = engine_.sessions.Connect(caller, unfinished);
  // The client must dial again, since the partition may be moving.
  if (!known_since.ok()) return Unavailable(known_since.status().message());
  engine_.journal.ForgetAllBut(caller.client, unfinished);
  const ServerOptions& options = engine_.options;
  v1::Welcome welcome;
  welcome.set_instance(engine_.instance);
  welcome.set_known(*known_since != caller.epoch);
  welcome.set_known_since(*known_since);
  welcome.set_checkpoint_folder(engine_.checkpoint_folder());
  welcome.set_follows_checkpoints(FollowsCheckpoints(options));
  welcome.set_mode(static_cast<v1::Mode>(options.mode));
  welcome.set_trainers(options.trainers);
  welcome.set_geo_steps(options.geo_steps);
  welcome.set_step_timeout_ms(absl::ToInt64Milliseconds(options.step_timeout));
  welcome.set_heartbeat_timeout_ms(absl::ToInt64Milliseconds(options.heartbeat_timeout));
  return welcome;
}

absl::Status ClientTracker::ExplainRestart(const v1::Hello& hello) const {
  if (hello.checkpoint_folder() == 0) {
    return DataLoss("it restarted empty, so this trainer's steps are lost; restart the job, with ",
                    "--checkpoint-dir to recover from this");
  }
  if (engine_.checkpoint_folder() != hello.checkpoint_folder()) {
    return DataLoss("it restarted without its checkpoint folder; check --checkpoint-dir, and that ",
                    "its volume is mounted");
  }
  return Aborted("it restarted from a checkpoint; connect anew, and resume");
}

void ClientTracker::Heard(const Caller& caller) {
  engine_.sessions.Heard(caller);
  if (IsTrainer(caller.rank, engine_.options)) engine_.monitor.Heard(caller).IgnoreError();
}

bool ClientTracker::WantsReview(const Caller& caller) {
  return !FollowsCheckpoints(engine_.options) &&
         engine_.index.get() == ServerIndex{caller.server_index, caller.server_count} &&
         engine_.store.review().ShouldAsk(caller);
}

void ClientTracker::Forget(const Caller& caller, std::span<const uint64_t> calls) {
  engine_.sessions.Forget(caller, calls);
  engine_.journal.Forget(caller.client, calls);
}

void ClientTracker::Disconnect(const Caller& caller, bool for_good, bool returning) {
  engine_.sessions.Disconnect(caller, for_good);
  if (!for_good) return;
  engine_.rendezvous.ClientLost(caller.client);
  engine_.reserver.Release(caller.client);
  engine_.edits.Release(caller.client);
  if (caller.rank >= 0) engine_.monitor.ClientGone(caller.client, !returning);
}

void ClientTracker::Sweep(Deadline due) {
  // A backup has no clients.
  if (!engine_.journal.enabled() || engine_.journal.leads()) FindLostClients(due);
  const Deadline next = After(kSweepEvery);
  engine_.timer.Schedule(next, [this, next] { Sweep(next); });
}

void ClientTracker::FindLostClients(Deadline due) {
  const absl::Duration timeout = engine_.options.heartbeat_timeout;
  // After this process was stopped or starved, its peers only seem silent.
  const absl::Duration late = Since(due);
  // So they do to a primary whose clients may have moved to its backup.
  const bool aside = engine_.journal.enabled() && !engine_.gate.has_lease();
  const bool stalled = aside || late > timeout / 4;
  engine_.monitor.Sweep(stalled ? late + (aside ? kSweepEvery : absl::ZeroDuration())
                                : absl::ZeroDuration());
  if (!stalled) Release(engine_.sessions.Sweep(timeout));
}

void ClientTracker::Release(const SessionTable::Losses& losses) {
  for (const uint64_t client : losses.lost) {
    engine_.rendezvous.ClientLost(client);
    engine_.monitor.ClientGone(client, false);
    engine_.edits.Release(client);
    engine_.store.ClientLost(client);
  }
  engine_.edits.ReleaseExpired();
  for (const auto& [client, silent] : losses.left) {
    engine_.workers.Post({}, [this, client = client, silent = silent] {
      engine_.store.review().ClientLeft(client, silent);
    });
  }
  for (const uint64_t client : losses.forgotten) {
    engine_.journal.WriteClient(client, v1::JournalEntry::Client::FORGOTTEN);
    engine_.store.uploads().Orphan(client);
    engine_.reserver.Release(client);
  }
}

}  // namespace sluice
