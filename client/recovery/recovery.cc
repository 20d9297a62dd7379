#include "client/recovery/recovery.h"

#include <algorithm>

#include "client/training/geo_worker.h"
#include "core/status.h"

namespace sluice {
namespace {

using internal::ClientState;
// Where a server stands in the job: its run, and the steps that it has from this trainer.
using ResumeState = v1::Standing;
using ResumeStates = std::vector<ResumeState>;

// Bounds the attempts to enter a run. An attempt fails only if it sets a damaged checkpoint aside,
// or if another trainer begins a run meanwhile, so few are needed.
constexpr int kMostRounds = 100;

v1::Resume ResumePhase(v1::Resume::Phase phase, uint64_t run = 0) {
  v1::Resume resume;
  resume.set_phase(phase);
  resume.set_run(run);
  return resume;
}

// Sends `resume` to the first `servers` servers, or to all if that is 0, and returns their states.
absl::StatusOr<ResumeStates> SendResume(ClientState& client, v1::Resume resume, int servers = 0) {
  resume.set_local_state(client.options.local_state);
  v1::Request request;
  *request.mutable_resume() = std::move(resume);
  std::vector<Exchange> exchanges = ToAll(client, request);
  if (servers != 0) exchanges.resize(servers);
  // A server that saves or restores a checkpoint may take much longer than a usual call.
  const absl::Duration timeout = client.has_checkpoints()
                                     ? std::max(client.StepTimeout(), client.options.timeout)
                                     : client.options.timeout;
  ASSIGN_OR_RETURN(std::vector<Answer> answers,
                   RunRound(client, "joining the job", timeout, std::move(exchanges)));
  ResumeStates states;
  for (Answer& answer : answers) states.push_back(std::move(*answer.response.mutable_standing()));
  return states;
}

bool AllInRun(const ResumeStates& states, uint64_t run) {
  return run != 0 && std::all_of(states.begin(), states.end(),
                                 [run](const ResumeState& one) { return one.run() == run; });
}

// Returns why the first server's run cannot go on with this trainer, or "" if it can.
std::string FindObstacle(const ClientState& client, const ResumeStates& states) {
  for (size_t i = 0; i < states.size(); ++i) {
    if (states[i].run() != states[0].run()) continue;
    if (!states[i].obstacle().empty()) return states[i].obstacle();
    if (states[i].steps() == states[0].steps()) continue;
    return Cat("server ", client.sessions[0]->address(), " has ", states[0].steps(),
               " steps from trainer ", *client.options.rank, ", but server ",
               client.sessions[i]->address(), " has ", states[i].steps());
  }
  return "";
}

// Has the first server begin a new run from the newest checkpoint, and returns its state in that
// run. Before that, the servers of the latest run save their current step if they can.
absl::StatusOr<ResumeState> BeginRun(ClientState& client, const ResumeStates& states) {
  uint64_t latest = 0;
  for (const ResumeState& state : states) latest = std::max(latest, state.run());
  v1::Resume save = ResumePhase(v1::Resume::SAVE, latest);
  for (size_t i = 0; i < states.size(); ++i) {
    if (states[i].run() != latest) save.add_absent(i);
  }
  if (latest != 0) RETURN_IF_ERROR(SendResume(client, std::move(save)).status());
  v1::Resume begin = ResumePhase(v1::Resume::BEGIN, states[0].run());
  begin.set_above(latest);
  ASSIGN_OR_RETURN(ResumeStates first, SendResume(client, std::move(begin), 1));
  return std::move(first[0]);
}

// Whether the first server has just begun the newest run, so that the others need only follow it.
bool CanFollow(const ResumeStates& states) {
  return states[0].run() != 0 && states[0].fresh() &&
         std::all_of(states.begin(), states.end(),
                     [&](const ResumeState& one) { return one.run() <= states[0].run(); });
}

}  // namespace

absl::Status EnterRun(ClientState& client) {
  // A run whose checkpoint one of the servers could not restore.
  uint64_t unrestorable_run = 0;
  absl::Status last_error = Unavailable("they keep returning to checkpoints");
  for (int round = 0; round < kMostRounds; ++round) {
    ASSIGN_OR_RETURN(ResumeStates states, SendResume(client, ResumePhase(v1::Resume::ASK)));
    const uint64_t run = states[0].run();
    const std::string obstacle = FindObstacle(client, states);
    if (obstacle.empty() && AllInRun(states, run)) {
      ASSIGN_OR_RETURN(states, SendResume(client, ResumePhase(v1::Resume::ENTER, run)));
      if (AllInRun(states, run)) return absl::OkStatus();
      continue;
    }
    if (!client.has_checkpoints()) {
      return DataLoss("the job cannot go on: ", obstacle,
                      "; restart the servers, with --checkpoint-dir to recover from this");
    }
    ResumeState leader = states[0];
    if (!obstacle.empty() || !CanFollow(states) || run == unrestorable_run) {
      ASSIGN_OR_RETURN(leader, BeginRun(client, states));
    }
    v1::Resume follow = ResumePhase(v1::Resume::FOLLOW, leader.run());
    *follow.mutable_files() = leader.files();
    absl::Status followed = SendResume(client, std::move(follow)).status();
    if (followed.ok()) continue;
    if (!absl::IsDataLoss(followed) && !absl::IsNotFound(followed)) return followed;
    // The first server chose the same files again, so there is no other checkpoint.
    if (followed == last_error) return followed;
    last_error = followed;
    unrestorable_run = leader.run();
  }
  return Annotate(last_error, "the servers cannot agree on where the job stands");
}

absl::StatusOr<Progress> Client::Resume() {
  if (!state_->options.rank)
    return FailedPrecondition("this client has no rank, so it cannot resume");
  ASSIGN_OR_RETURN(const ResumeStates states, SendResume(*state_, ResumePhase(v1::Resume::ASK)));
  const ResumeState& earliest = *std::min_element(
      states.begin(), states.end(),
      [](const ResumeState& a, const ResumeState& b) { return a.steps() < b.steps(); });
  Progress progress{earliest.steps(), earliest.position()};
  if (mode() == Mode::kSync) return progress;
  v1::Resume replay = ResumePhase(v1::Resume::REPLAY);
  replay.set_steps(progress.steps);
  RETURN_IF_ERROR(SendResume(*state_, std::move(replay)).status());
  if (state_->geo == nullptr) return progress;
  auto local = std::make_shared<Progress>(std::move(progress));
  RETURN_IF_ERROR(state_->geo->Run("resume", [local](GeoTrainer& geo) {
    *local = geo.Resume(local->position);
    return absl::OkStatus();
  }));
  return *local;
}

}  // namespace sluice
