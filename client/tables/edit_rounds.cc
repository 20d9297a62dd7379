#include "client/tables/edit_rounds.h"

#include <algorithm>
#include <atomic>

#include "absl/time/clock.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr absl::Duration kPauseWhileBusy = absl::Milliseconds(5);
// A trainer that connects brings the servers into one run, one after another.
constexpr absl::Duration kPatienceForRun = absl::Seconds(1);

// One attempt at an edit.
class EditRounds : public std::enable_shared_from_this<EditRounds> {
 public:
  enum class Stage : uint8_t { kUnsent, kReserving, kCommitting };

  EditRounds(OperationPtr operation, std::vector<Exchange> exchanges, EditCheck check)
      : operation_(std::move(operation)),
        exchanges_(std::move(exchanges)),
        check_(std::move(check)) {
    for (const Exchange& exchange : exchanges_) servers_.push_back(exchange.server);
  }

  Stage stage() const { return stage_; }
  bool busy() const { return busy_; }
  bool between_runs() const { return between_runs_; }

  void Start() {
    const bool alone = servers_.size() == 1 && check_ == nullptr;
    for (Exchange& exchange : exchanges_) {
      exchange.request.set_ordered(true);
      exchange.request.mutable_edit()->set_ticket(ticket_);
      exchange.request.mutable_edit()->set_phase(alone ? v1::Edit::APPLY : v1::Edit::RESERVE);
    }
    if (alone) return Commit(std::move(exchanges_));
    stage_ = Stage::kReserving;
    const auto self = shared_from_this();
    operation_->Round(
        std::move(exchanges_), [self](std::vector<Answer>& reserved) { self->Reach(reserved); },
        [self](const Answer& failed, const std::vector<Answer>&) {
          if (failed.never_sent) self->stage_ = Stage::kUnsent;
          self->busy_ = failed.response.busy();
          self->operation_->Fail(failed.status);
        });
  }

  std::vector<Exchange> Phase(v1::Edit::Phase phase, uint64_t step = 0) const {
    std::vector<Exchange> exchanges;
    for (const int server : servers_) {
      v1::Edit& edit = *exchanges.emplace_back(Exchange{server}).request.mutable_edit();
      edit.set_phase(phase);
      edit.set_ticket(ticket_);
      edit.set_step(step);
    }
    return exchanges;
  }

 private:
  void Reach(const std::vector<Answer>& reserved) {
    if (const absl::Status refusal = check_ ? check_(reserved) : absl::OkStatus(); !refusal.ok()) {
      return operation_->Fail(refusal);
    }
    const internal::ClientState& client = operation_->client();
    if (client.mode() != Mode::kSync || client.job.trainers() == 0)
      return Commit(Phase(v1::Edit::COMMIT));
    uint64_t step = 0;
    for (const Answer& answer : reserved) {
      step = std::max(step, answer.response.step());
      if (answer.response.run() == reserved[0].response.run()) continue;
      between_runs_ = true;
      return operation_->Fail(
          FailedPrecondition("a server has restarted, and the job will return to a checkpoint when "
                             "a trainer resumes; make the edit after that"));
    }
    operation_->Round(Phase(v1::Edit::REACH, step), [self = shared_from_this()](auto&) {
      self->Commit(self->Phase(v1::Edit::COMMIT));
    });
  }

  void Commit(std::vector<Exchange> exchanges) {
    stage_ = Stage::kCommitting;
    // A server that fails now must not keep the commit from the others.
    operation_->set_patience(operation_->remaining());
    const auto self = shared_from_this();
    operation_->Round(
        std::move(exchanges), [self](auto&) { self->operation_->Succeed(); },
        [self](const Answer& failed, const std::vector<Answer>& all) {
          if (failed.never_sent || (all.size() == 1 && failed.from_server))
            self->stage_ = Stage::kUnsent;
          self->operation_->Fail(failed.status);
        });
  }

  const OperationPtr operation_;
  std::vector<Exchange> exchanges_;
  const EditCheck check_;
  const uint64_t ticket_ = RandomId() | 1;
  std::vector<int> servers_;
  std::atomic<Stage> stage_ = Stage::kUnsent;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> between_runs_ = false;
};

// Lets each server go on, whether or not the others can be reached. One that does not hear of it
// gives the edit up at its deadline.
void CancelEdit(internal::ClientState& client, const EditRounds& rounds) {
  const absl::Duration timeout = absl::Milliseconds(client.job.heartbeat_timeout_ms());
  std::vector<Pending> cancels;
  for (Exchange& cancel : rounds.Phase(v1::Edit::CANCEL)) {
    const OperationPtr operation = Operation::Start(client, "cancelling the edit", timeout);
    operation->Round({std::move(cancel)}, [operation](auto&) { operation->Succeed(); });
    cancels.emplace_back(operation);
  }
  for (const Pending& cancel : cancels) cancel.WaitFor(absl::Seconds(1));
}

}  // namespace

absl::Status RunEdit(internal::ClientState& client, const char* verb,
                     const std::vector<Exchange>& exchanges, const EditCheck& check) {
  RETURN_IF_ERROR(client.EnlistServers(/*wait=*/true));
  const Clock::time_point began = Clock::now();
  const Deadline deadline = After(client.TrainingTimeout());
  for (absl::Duration timeout = client.TrainingTimeout();; timeout = Until(deadline)) {
    const OperationPtr operation = Operation::Start(client, verb, timeout);
    const auto rounds = std::make_shared<EditRounds>(operation, exchanges, check);
    client.training_order.Run(operation, Fence(nullptr), false, [rounds] {
      rounds->Start();
      return absl::OkStatus();
    });
    absl::Status status = Pending(operation).Wait();
    if (status.ok() || rounds->stage() == EditRounds::Stage::kUnsent) return status;
    if (rounds->stage() == EditRounds::Stage::kCommitting) {
      return {status.code(), Cat(status.message(),
                                 "; the edit may have applied on some servers, so make it again")};
    }
    CancelEdit(client, *rounds);
    const bool may_pass =
        rounds->busy() || (rounds->between_runs() && Since(began) < kPatienceForRun);
    if (!may_pass || Until(deadline) < 2 * kPauseWhileBusy) return status;
    absl::SleepFor(kPauseWhileBusy);
  }
}

}  // namespace sluice
