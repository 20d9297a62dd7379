#include "trainer/learn/local_checkpointer.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"
#include "core/log.h"
#include "core/resume_scope.h"
#include "core/status.h"
#include "trainer/learn/model_file.h"
#include "trainer/learn/position.h"

namespace sluice::trainer {
namespace {

std::string SavedPositionName() { return Cat(kResumeScope, "position"); }

// Turns a failed save into a warning. ABORTED is passed on, because it means that the job has
// returned to a checkpoint.
absl::Status TolerateFailedSave(const absl::Status& status) {
  if (status.ok() || absl::IsAborted(status)) return status;
  LogWarning(Cat("a checkpoint failed, and training goes on: ", status.message()));
  return absl::OkStatus();
}

}  // namespace

absl::Status LocalCheckpointer::OpenOwnStore() {
  const Credentials secret = {.token = Cat(RandomId(), RandomId())};
  ASSIGN_OR_RETURN(own_server_, Server::Start({.checkpoint_dir = setup_.checkpoints.dir,
                                               .checkpoint_keep = setup_.checkpoints.keep,
                                               .server_count = 1,
                                               .credentials = secret}));
  ASSIGN_OR_RETURN(own_client_, Client::Connect({.servers = {own_server_->address()},
                                                 .timeout = setup_.client.timeout,
                                                 .credentials = secret}));
  store_ = &*own_client_;
  return absl::OkStatus();
}

absl::StatusOr<std::string> LocalCheckpointer::Load(const Scope& into) {
  if (store_ == nullptr) RETURN_IF_ERROR(OpenOwnStore());
  const absl::Status found = store_->Get({SavedPositionName()}, into).Wait();
  if (absl::IsNotFound(found)) {
    if (!own_client_) return "";
    ASSIGN_OR_RETURN(const std::vector<VariableInfo> others, store_->List());
    return others.empty() ? "" : "unknown";
  }
  RETURN_IF_ERROR(found);
  ASSIGN_OR_RETURN(const LoDTensor saved, into.Get<LoDTensor>(SavedPositionName()));
  std::string position = TextOfTensor(saved);
  // If the saved settings differ, so may the variables' names. They are not read then, and Restore
  // refuses the settings on every rank.
  if (DecodePosition(position, setup_.settings).ok()) {
    RETURN_IF_ERROR(store_->Get(state_.Names(), into).Wait());
  }
  return position;
}

absl::StatusOr<int64_t> LocalCheckpointer::Restore() {
  const bool first = setup_.job.rank == 0;
  const Scope saved;
  ASSIGN_OR_RETURN(const std::string loaded, first ? Load(saved) : std::string());
  ASSIGN_OR_RETURN(const LoDTensor position, group_.BroadcastFromRank0(TensorOfText(loaded)));
  if (position.numel() == 0) return 0;
  ASSIGN_OR_RETURN(restored_, DecodePosition(TextOfTensor(position), setup_.settings));
  for (const std::string& name : state_.Names()) {
    ASSIGN_OR_RETURN(const LoDTensor own, first ? saved.Get<LoDTensor>(name) : LoDTensor());
    ASSIGN_OR_RETURN(const LoDTensor shared, group_.BroadcastFromRank0(own));
    saved.Set(name, shared);
  }
  RETURN_IF_ERROR(state_.Restore(saved));
  return restored_;
}

absl::StatusOr<bool> LocalCheckpointer::AgreeToStop(int64_t steps, bool wanted,
                                                    absl::Duration step_time) {
  constexpr int64_t kAskEveryMicros = 50'000;
  constexpr int64_t kMostStepsBetween = 256;
  if (group_.alone()) return wanted;
  if (steps < next_stop_vote_) return false;
  ASSIGN_OR_RETURN(const std::vector<int64_t> answer,
                   group_.AllReduceMax({wanted ? 1 : 0, absl::ToInt64Microseconds(step_time) + 1}));
  next_stop_vote_ = steps + std::min(kAskEveryMicros / answer[1], kMostStepsBetween);
  return answer[0] != 0;
}

absl::Status LocalCheckpointer::BeginSave(int64_t steps) {
  ASSIGN_OR_RETURN(std::vector<NamedVariable> variables, state_.Capture());
  variables.push_back({SavedPositionName(), TensorOfText(EncodePosition(steps, setup_.settings))});
  for (NamedVariable& variable : ArchitectureForCheckpoints(state_.model.architecture)) {
    variables.push_back(std::move(variable));
  }
  RETURN_IF_ERROR(store_->Put(std::move(variables)).Wait());
  saving_ = store_->Checkpoint();
  return absl::OkStatus();
}

absl::Status LocalCheckpointer::AwaitSave() {
  return saving_ ? std::exchange(saving_, std::nullopt)->Wait() : absl::OkStatus();
}

absl::Status LocalCheckpointer::SaveInBackground(int64_t steps) {
  if (setup_.job.rank != 0) return absl::OkStatus();
  RETURN_IF_ERROR(TolerateFailedSave(AwaitSave()));
  return TolerateFailedSave(BeginSave(steps));
}

absl::Status LocalCheckpointer::Save(int64_t steps) {
  if (setup_.job.rank != 0 || steps == restored_) return absl::OkStatus();
  RETURN_IF_ERROR(TolerateFailedSave(AwaitSave()));
  absl::Status status = BeginSave(steps);
  if (status.ok()) status = AwaitSave();
  return Annotate(status, "the checkpoint of step ", steps);
}

}  // namespace sluice::trainer
