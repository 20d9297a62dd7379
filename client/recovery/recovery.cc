// Checkpoints, and a trainer's way back into its job.

#include "client/recovery/recovery.h"

#include <algorithm>

#include "client/training/geo_calls.h"
#include "core/status.h"

namespace sluice {
namespace {

using internal::ClientState;
using Standings = std::vector<v1::Standing>;

// Each round that fails sets a damaged checkpoint aside, or is overtaken by another trainer.
constexpr int kMostRounds = 100;

v1::Resume ResumePhase(v1::Resume::Phase phase, uint64_t run = 0) {
  v1::Resume resume;
  resume.set_phase(phase);
  resume.set_run(run);
  return resume;
}

// Asks the first `servers` servers, or all.
absl::StatusOr<Standings> AskStandings(ClientState& client, v1::Resume resume, int servers = 0) {
  resume.set_local_state(client.options.local_state);
  v1::Request request;
  *request.mutable_resume() = std::move(resume);
  std::vector<Exchange> exchanges = ToAll(client, request);
  if (servers != 0) exchanges.resize(servers);
  // Only a checkpoint can keep a server this long.
  const absl::Duration timeout = client.has_checkpoints()
                                     ? std::max(client.StepTimeout(), client.options.timeout)
                                     : client.options.timeout;
  ASSIGN_OR_RETURN(std::vector<Answer> answers,
                   RunRound(client, "joining the job", timeout, std::move(exchanges)));
  Standings standings;
  for (Answer& answer : answers)
    standings.push_back(std::move(*answer.response.mutable_standing()));
  return standings;
}

bool AllInRun(const Standings& standings, uint64_t run) {
  return run != 0 && std::all_of(standings.begin(), standings.end(),
                                 [run](const v1::Standing& one) { return one.run() == run; });
}

// Why the first server's run cannot go on with this trainer. Empty if it can.
std::string FindObstacle(const ClientState& client, const Standings& standings) {
  const std::vector<std::string>& servers = client.options.servers;
  for (size_t i = 0; i < standings.size(); ++i) {
    if (standings[i].run() != standings[0].run()) continue;
    if (!standings[i].obstacle().empty()) return standings[i].obstacle();
    if (standings[i].steps() == standings[0].steps()) continue;
    return Cat("server ", servers[0], " has ", standings[0].steps(), " steps from trainer ",
               *client.options.rank, ", but server ", servers[i], " has ", standings[i].steps());
  }
  return "";
}

// Has the first server leave its run for a new one, and returns its standing there.
absl::StatusOr<v1::Standing> BeginRun(ClientState& client, const Standings& standings) {
  uint64_t latest = 0;
  for (const v1::Standing& standing : standings) latest = std::max(latest, standing.run());
  v1::Resume save = ResumePhase(v1::Resume::SAVE, latest);
  for (size_t i = 0; i < standings.size(); ++i) {
    if (standings[i].run() != latest) save.add_absent(i);
  }
  if (latest != 0) RETURN_IF_ERROR(AskStandings(client, std::move(save)).status());
  v1::Resume begin = ResumePhase(v1::Resume::BEGIN, standings[0].run());
  begin.set_above(latest);
  ASSIGN_OR_RETURN(Standings first, AskStandings(client, std::move(begin), 1));
  return std::move(first[0]);
}

// Whether the others need only catch up with the first server.
bool CanFollow(const Standings& standings) {
  return standings[0].run() != 0 && standings[0].fresh() &&
         std::all_of(standings.begin(), standings.end(),
                     [&](const v1::Standing& one) { return one.run() <= standings[0].run(); });
}

void AwaitSaves(const OperationPtr& operation, const std::vector<Answer>& begun) {
  std::vector<Exchange> exchanges = ToAll(operation->client(), {});
  for (size_t i = 0; i < exchanges.size(); ++i) {
    v1::Checkpoint& await = *exchanges[i].request.mutable_checkpoint();
    await.set_phase(v1::Checkpoint::AWAIT);
    await.set_save(begun[i].response.save());
  }
  operation->Round(std::move(exchanges),
                   [operation](std::vector<Answer>&) { operation->Succeed(); });
}

// The servers that are behind apply one more step, which they have been sent or soon will be.
void SaveHeldStep(const OperationPtr& operation, const std::vector<Answer>& held) {
  v1::Request request;
  v1::Checkpoint& save = *request.mutable_checkpoint();
  for (const Answer& answer : held) save.set_step(std::max(save.step(), answer.response.step()));
  for (const Answer& answer : held) {
    if (answer.response.step() != save.step()) continue;
    save.set_save(std::max(save.save(), answer.response.save()));
  }
  operation->Round(ToAll(operation->client(), request),
                   [operation](std::vector<Answer>& begun) { AwaitSaves(operation, begun); });
}

}  // namespace

absl::Status EnterRun(ClientState& client) {
  // A run whose checkpoint one of the servers could not restore.
  uint64_t spoilt = 0;
  absl::Status trouble = Unavailable("they keep returning to checkpoints");
  for (int round = 0; round < kMostRounds; ++round) {
    ASSIGN_OR_RETURN(Standings standings, AskStandings(client, ResumePhase(v1::Resume::ASK)));
    const uint64_t run = standings[0].run();
    const std::string obstacle = FindObstacle(client, standings);
    if (obstacle.empty() && AllInRun(standings, run)) {
      ASSIGN_OR_RETURN(standings, AskStandings(client, ResumePhase(v1::Resume::ENTER, run)));
      if (AllInRun(standings, run)) return absl::OkStatus();
      continue;
    }
    if (!client.has_checkpoints()) {
      return DataLoss("the job cannot go on: ", obstacle,
                      "; restart the servers, with --checkpoint-dir to recover from this");
    }
    v1::Standing leader = standings[0];
    if (!obstacle.empty() || !CanFollow(standings) || run == spoilt) {
      ASSIGN_OR_RETURN(leader, BeginRun(client, standings));
    }
    v1::Resume follow = ResumePhase(v1::Resume::FOLLOW, leader.run());
    *follow.mutable_files() = leader.files();
    absl::Status followed = AskStandings(client, std::move(follow)).status();
    if (followed.ok()) continue;
    if (!absl::IsDataLoss(followed) && !absl::IsNotFound(followed)) return followed;
    trouble = followed;
    spoilt = leader.run();
  }
  return Annotate(trouble, "the servers cannot agree on where the job stands");
}

absl::StatusOr<Progress> Client::Resume() {
  if (!state_->options.rank)
    return FailedPrecondition("this client has no rank, so it cannot resume");
  ASSIGN_OR_RETURN(const Standings standings, AskStandings(*state_, ResumePhase(v1::Resume::ASK)));
  const v1::Standing& earliest = *std::min_element(
      standings.begin(), standings.end(),
      [](const v1::Standing& a, const v1::Standing& b) { return a.steps() < b.steps(); });
  Progress progress{earliest.steps(), earliest.position()};
  if (mode() == Mode::kSync) return progress;
  v1::Resume replay = ResumePhase(v1::Resume::REPLAY);
  replay.set_steps(progress.steps);
  RETURN_IF_ERROR(AskStandings(*state_, std::move(replay)).status());
  if (state_->geo == nullptr) return progress;
  auto local = std::make_shared<Progress>(std::move(progress));
  RETURN_IF_ERROR(state_->geo->Run("resume", [local](GeoTrainer& geo) {
    *local = geo.Resume(local->position);
    return absl::OkStatus();
  }));
  return *local;
}

Pending Client::Checkpoint(std::optional<absl::Duration> timeout) {
  const OperationPtr operation =
      Operation::Start(*state_, "the checkpoint", timeout.value_or(state_->StepTimeout()));
  state_->training_order.Run(operation, Fence(nullptr), false, [operation] {
    v1::Request request;
    request.set_ordered(true);
    request.mutable_checkpoint()->set_phase(v1::Checkpoint::HOLD);
    operation->Round(ToAll(operation->client(), request),
                     [operation](std::vector<Answer>& held) { SaveHeldStep(operation, held); });
    return absl::OkStatus();
  });
  return Pending(operation);
}

}  // namespace sluice
