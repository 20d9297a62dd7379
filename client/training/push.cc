#include "client/training/push.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "params/update_cost.h"
#include "transport/messages/values.h"
#include "transport/messages/version.h"

namespace sluice {
namespace {

// For the names, the call itself, and rounding.
constexpr uint64_t kPushBytesPerGradient = 4 * kKiB;
constexpr uint64_t kExpectedBytesOfTablePush = 8 * kMiB;

// A step may have to sum a dense block's gradients, and to copy the block for a reader.
uint64_t BlockScratchBytes(uint64_t elements) { return 2 * elements * sizeof(float); }

// What is known of a push. It changes once from kHeld, and once from kSent.
enum class PushFate : uint8_t {
  // No server applies it unless it is committed.
  kHeld,
  // Servers may apply it.
  kSent,
  kTakenByAll,
  kTakenByNone,
};

using SharedFate = std::shared_ptr<std::atomic<PushFate>>;

bool LeaveHeld(const SharedFate& fate, PushFate next) {
  PushFate held = PushFate::kHeld;
  return fate->compare_exchange_strong(held, next);
}

std::vector<Exchange> Confirmations(const std::vector<int>& servers, uint64_t ticket, bool commit) {
  std::vector<Exchange> exchanges;
  for (const int server : servers) {
    v1::Confirm& confirm = *exchanges.emplace_back(Exchange{server}).request.mutable_confirm();
    confirm.set_ticket(ticket);
    confirm.set_commit(commit);
  }
  return exchanges;
}

// Commits the held push once every server has reserved for it. A server that refuses says so in its
// answer to the push itself, which ends `push` and with it these calls.
void CommitWhenReserved(const OperationPtr& push, const OperationPtr& confirming,
                        const std::vector<int>& servers, uint64_t ticket, const SharedFate& fate) {
  auto on_error = [push, confirming, fate](const Answer& failed, const std::vector<Answer>&) {
    // At the deadline, the answer to the push says better what it waited for.
    if (!absl::IsDeadlineExceeded(failed.status) && LeaveHeld(fate, PushFate::kTakenByNone)) {
      push->Fail(failed.status);
    }
    confirming->Fail(failed.status);
  };
  auto on_reserved = [confirming, servers, ticket, fate](std::vector<Answer>&) {
    if (!LeaveHeld(fate, PushFate::kSent)) return confirming->Cancel();
    // A server that fails now must not keep the commit from the others.
    confirming->set_patience(confirming->remaining());
    confirming->Round(Confirmations(servers, ticket, true),
                      [confirming](std::vector<Answer>&) { confirming->Succeed(); });
  };
  confirming->Round(Confirmations(servers, ticket, false), on_reserved, on_error);
}

PushFate FateAfterError(const Answer& failed, const std::vector<Answer>& all) {
  if (failed.never_sent) return PushFate::kTakenByNone;
  const auto took = [](const Answer& answer) { return answer.response.pushed(); };
  if (std::all_of(all.begin(), all.end(), took)) return PushFate::kTakenByAll;
  return all.size() == 1 && failed.from_server ? PushFate::kTakenByNone : PushFate::kSent;
}

// A synchronous trainer cannot go on once it does not know where the servers' step stands.
bool LosesStep(const absl::Status& error, PushFate fate) {
  const bool step_is_open = fate == PushFate::kTakenByAll && absl::IsDeadlineExceeded(error);
  return fate == PushFate::kSent || step_is_open;
}

absl::Status PushError(const absl::Status& error, PushFate fate, bool is_sync,
                       const std::string& awaited) {
  // After these errors the trainer has to resume, which tells it which steps were taken.
  if (absl::IsAborted(error) || absl::IsDataLoss(error)) return error;
  if (fate == PushFate::kTakenByNone) {
    if (!absl::IsDeadlineExceeded(error) || awaited.empty()) return error;
    return DeadlineExceeded(error.message(), "; there was no answer from ", awaited,
                            ", so no server has taken it");
  }
  return {error.code(), Cat(error.message(), "; the gradients ",
                            fate == PushFate::kTakenByAll ? "were" : "may have been",
                            " taken, so do not push them again",
                            is_sync && LosesStep(error, fate) ? "; connect anew, and resume" : "")};
}

}  // namespace

bool CanHoldPushes(const internal::ClientState& client) {
  return client.AllServersHave(kHeldPushes);
}

void PushCost::Add(const v1::Placement& layout, const Variable& gradient) {
  const Dims dims = DimsOf(layout.shape());
  const uint64_t width = RowWidth(dims);
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  const uint64_t ids = sparse != nullptr ? sparse->rows().size() : 0;
  bytes +=
      kPushBytesPerGradient + params::BytesOf(gradient) + params::ScratchBytesOfRows(ids, width);
  if (layout.table()) {
    bytes += params::GrowthBytesOfRows(ids, params::LargestStride(width));
  } else {
    bytes += BlockScratchBytes(FirstRowOfPart(RowCount(dims), layout.parts(), 1) * width);
  }
  may_be_refused |= layout.limits_rows() && ids > 0;
}

uint64_t ExpectedPushBytes(uint64_t elements) {
  if (elements == 0) return kExpectedBytesOfTablePush;
  return 2 * (kPushBytesPerGradient + elements * sizeof(float) + BlockScratchBytes(elements));
}

void SendPush(const OperationPtr& operation, std::vector<Exchange> exchanges,
              const std::vector<PushCost>& costs, PushRefusal refused,
              Operation::OnAnswers on_answers) {
  internal::ClientState& client = operation->client();
  std::vector<int> servers;
  std::vector<uint64_t> marks;
  bool fits = true;
  for (size_t i = 0; i < exchanges.size() && client.servers() > 1; ++i) {
    const PushCost& cost = costs[exchanges[i].server];
    const GrantedRoom::Spent spent = client.room->Spend(exchanges[i].server, cost.bytes);
    exchanges[i].request.set_room(spent.wanted);
    fits &= spent.fits && !cost.may_be_refused;
    servers.push_back(exchanges[i].server);
    marks.push_back(spent.mark);
  }
  const bool held = !fits && servers.size() > 1 && CanHoldPushes(client);
  const uint64_t ticket = held ? RandomId() | 1 : 0;
  for (Exchange& exchange : exchanges) exchange.request.mutable_train()->set_ticket(ticket);

  const auto fate =
      std::make_shared<std::atomic<PushFate>>(held ? PushFate::kHeld : PushFate::kSent);
  const OperationPtr confirming =
      held ? Operation::Start(client, "confirming the push", operation->remaining()) : nullptr;
  const bool is_sync = client.mode() == Mode::kSync;
  operation->AtEnd(
      [&client, is_sync, fate, refused = std::move(refused)](const absl::Status& status) {
        LeaveHeld(fate, PushFate::kTakenByNone);
        if (refused != nullptr) *refused = *fate == PushFate::kTakenByNone;
        if (is_sync && LosesStep(status, *fate)) client.LoseStep(status);
      });
  if (held) operation->WaitsFor(confirming);
  // A server that has taken the push, or has saved its step on stopping, needs the others to get it
  // too. So its error does not cancel the requests to them at once.
  operation->set_patience(absl::Milliseconds(client.job.heartbeat_timeout_ms()));

  auto on_taken = [room = client.room, fate, servers, marks = std::move(marks),
                   on_answers = std::move(on_answers)](std::vector<Answer>& answers) {
    *fate = PushFate::kTakenByAll;
    for (size_t i = 0; i < servers.size(); ++i) {
      room->Renew(servers[i], marks[i], answers[i].response.room());
    }
    on_answers(answers);
  };
  auto on_error = [operation, fate, confirming, is_sync](const Answer& failed,
                                                         const std::vector<Answer>& all) {
    LeaveHeld(fate, PushFate::kTakenByNone);
    if (*fate == PushFate::kSent) *fate = FateAfterError(failed, all);
    const bool awaits = confirming != nullptr && !confirming->ended();
    operation->Fail(PushError(failed.status, *fate, is_sync, awaits ? confirming->Awaited() : ""));
  };
  operation->Round(std::move(exchanges), on_taken, on_error);
  if (held) CommitWhenReserved(operation, confirming, servers, ticket, fate);
}

}  // namespace sluice
