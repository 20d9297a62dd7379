#include "client/call/operation.h"

#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/call/client_state.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "core/thread/poll.h"
#include "transport/event_loop.h"

namespace sluice {
namespace {

// A server's own error for a deadline says who was missing, so it gets this long to arrive.
constexpr absl::Duration kWaitForServersReason = absl::Seconds(1);

// After a call this short, the next waiter polls the network itself for as long, which saves the
// two wake-ups of an I/O thread and its own. A busy machine or a far server never gets here.
std::chrono::microseconds QuickCall(const internal::ClientState& client) {
  return std::chrono::microseconds(client.cores >= kCoresToSpareOne ? 1500 : 300);
}

// A trainer with cores to spare spins through this much of a longer call, as CUDA does. Its thread
// would otherwise wake late, and on a cold core.
constexpr absl::Duration kSpinOfTrainer = absl::Milliseconds(10);

bool HasNewerDType(const NamedVariable& variable) {
  const LoDTensor* elements = ElementsOf(variable.value);
  return elements != nullptr && IsOnlyStored(elements->dtype());
}

}  // namespace

OperationPtr Operation::Start(internal::ClientState& client, const char* verb,
                              absl::Duration timeout) {
  // Taken first, so that it comes before that of an operation which is given this one's remaining
  // time.
  const Deadline expiry = After(timeout + kWaitForServersReason);
  auto operation = std::make_shared<Operation>(client, verb, timeout);
  {
    MutexLock lock(operation->state_mutex_);
    operation->expiry_ = client.timer.Schedule(expiry, [operation] { operation->Expire(); });
  }
  if (!client.Register(operation)) operation->Fail(Cancelled("the client was closed"));
  return operation;
}

bool Operation::ended() const {
  MutexLock lock(state_mutex_);
  return ended_;
}

absl::Status Operation::CheckCapabilities(const std::vector<Exchange>& exchanges) const {
  // The lock keeps the operation from ending, and so the client alive.
  MutexLock lock(state_mutex_);
  for (size_t i = 0; i < exchanges.size() && !ended_; ++i) {
    const v1::Request& request = exchanges[i].request;
    const ClientSession& session = *client_.sessions[exchanges[i].server];
    RETURN_IF_ERROR(session.CheckCapability(request, client_.traits_of(request)));
    if (std::ranges::any_of(exchanges[i].values, HasNewerDType))
      RETURN_IF_ERROR(session.CheckCapability(request, {.capability = kMoreDTypes}));
  }
  return absl::OkStatus();
}

void Operation::Round(std::vector<Exchange> exchanges, OnAnswers on_answers, OnError on_error) {
  if (const absl::Status refusal = CheckCapabilities(exchanges); !refusal.ok()) {
    return on_error ? on_error({.status = refusal, .never_sent = true}, {}) : Fail(refusal);
  }
  auto round = std::make_shared<RoundState>();
  round->answers.resize(exchanges.size());
  if (exchanges.empty()) return on_answers(round->answers);
  round->open.resize(exchanges.size());
  round->left = exchanges.size();
  round->on_answers = std::move(on_answers);
  round->on_error = std::move(on_error);
  // Calls are queued under the lock, so that an end on another thread finds every one to cancel.
  std::vector<ClientSession*> used;
  {
    MutexLock lock(state_mutex_);
    if (ended_) return;
    round_ = round;
    for (size_t i = 0; i < exchanges.size(); ++i) {
      const int server = exchanges[i].server;
      auto done = [self = shared_from_this(), round, i](Answer&& answer) {
        self->OnAnswer(round, i, std::move(answer));
      };
      used.push_back(client_.sessions[server].get());
      const OperationTraits traits = client_.traits_of(exchanges[i].request);
      round->open[i] = {server,
                        used.back()->Queue(std::move(exchanges[i]), traits, deadline_, done)};
    }
  }
  for (ClientSession* session : used) session->Flush();
}

void Operation::BeforeWait(absl::Duration most) {
  std::shared_ptr<void> keep_loop_alive;
  EventLoop* loop = nullptr;
  absl::Duration limit;
  {
    MutexLock lock(state_mutex_);
    if (ended_) return;
    if (client_.calls_are_quick) {
      loop = &client_.dialer->loop();
      keep_loop_alive = loop->KeepAlive();
      limit = absl::FromChrono(QuickCall(client_));
    } else {
      client_.dialer->loop().EndCallerPolling();
      if (client_.options.rank && client_.cores >= kCoresToSpareOne)
        limit = kSpinOfTrainer - elapsed();
    }
  }
  const auto done = [this] { return published(); };
  const auto until = absl::ToChronoNanoseconds(std::min(limit, most));
  if (loop != nullptr) return loop->PollOnCaller(done, until);
  Spin(until, done);
}

void Operation::ContinueInBackground() {
  MutexLock lock(state_mutex_);
  if (!ended_) client_.dialer->loop().EndCallerPolling();
}

void Operation::set_patience(absl::Duration patience) {
  MutexLock lock(state_mutex_);
  patience_ = patience;
}

void Operation::Later(absl::Duration delay, std::function<void()> task) {
  MutexLock lock(state_mutex_);
  if (ended_) return;
  client_.timer.Schedule(After(delay), [self = shared_from_this(), task = std::move(task)] {
    if (!self->ended()) task();
  });
}

void Operation::OnAnswer(const std::shared_ptr<RoundState>& round, size_t index, Answer&& answer) {
  {
    MutexLock lock(state_mutex_);
    if (round != round_) return;
    const bool ok = answer.status.ok();
    const bool waits = patience_ > absl::ZeroDuration() && answer.from_server &&
                       (absl::IsAborted(answer.status) || answer.response.pushed());
    round->open[index].second = 0;
    round->answers[index] = std::move(answer);
    if (!ok && !round->failed) round->failed = index;
    if (--round->left > 0 && (ok || waits)) {
      if (round->failed != index) return;
      client_.timer.Cancel(expiry_);
      expiry_ =
          client_.timer.Schedule(std::min(After(patience_), deadline_),
                                 [self = shared_from_this(), round] { self->EndRound(round); });
      return;
    }
  }
  EndRound(round);
}

void Operation::EndRound(const std::shared_ptr<RoundState>& round) {
  {
    MutexLock lock(state_mutex_);
    if (round != round_) return;
    // Nothing can end the operation while a call could still write to its destination.
    for (const auto& [server, call] : round->open) client_.sessions[server]->Cancel(call);
    round_ = nullptr;
  }
  if (!round->failed) return round->on_answers(round->answers);
  FlushServers(*round);
  const Answer& failed = round->answers[*round->failed];
  round->on_error ? round->on_error(failed, round->answers) : Fail(failed.status);
}

void Operation::Succeed(const std::function<absl::Status(Versions&)>& deliver) {
  const OperationPtr self = shared_from_this();
  std::shared_ptr<RoundState> round;
  std::vector<std::function<void(const absl::Status&)>> hooks;
  Repair repair;
  const char* unrepaired = nullptr;
  Timer::Id expiry;
  {
    MutexLock lock(state_mutex_);
    if (std::exchange(ended_, true)) return;
    round = std::exchange(round_, nullptr);
    hooks.swap(hooks_);
    repair.swap(repair_);
    unrepaired = unrepaired_;
    expiry = expiry_;
  }
  if (round != nullptr) {
    for (const auto& [server, call] : round->open) client_.sessions[server]->Cancel(call);
    FlushServers(*round);
  }
  client_.timer.Cancel(expiry);
  client_.calls_are_quick = Clock::now() - began_ < QuickCall(client_);
  Versions versions;
  absl::Status status = deliver ? deliver(versions) : absl::OkStatus();
  if (absl::IsAborted(status)) client_.returning = true;
  for (const auto& hook : hooks) hook(status);
  if (TraceRecorder* trace = client_.trace.recorder().IfLeased()) {
    trace->AddSince(began_, verb_, ClientTrace::kCalls, std::string(status.message()));
  }
  if (const auto repairing = repair && !status.ok() ? repair(status) : std::nullopt) {
    return repairing->Then([self, status, unrepaired](const absl::Status& repaired) {
      self->client_.Unregister(self);
      self->Publish({status.code(), Cat(status.message(), repaired.ok() ? "" : unrepaired)}, {});
    });
  }
  client_.Unregister(self);
  Publish(status, std::move(versions));
}

void Operation::Fail(const absl::Status& why) {
  Succeed([&](Versions&) { return why; });
}

void Operation::Cancel() { Fail(Cancelled(verb_, " was cancelled")); }

void Operation::AtEnd(std::function<void(const absl::Status&)> hook) {
  {
    MutexLock lock(state_mutex_);
    if (!ended_) return hooks_.push_back(std::move(hook));
  }
  hook(Cancelled(verb_, " has ended"));
}

void Operation::OnFailure(Repair repair, const char* unrepaired) {
  MutexLock lock(state_mutex_);
  if (ended_) return;
  repair_ = std::move(repair);
  unrepaired_ = unrepaired;
}

void Operation::FlushServers(const RoundState& round) {
  for (const auto& [server, call] : round.open) client_.sessions[server]->Flush();
}

void Operation::WaitsFor(const OperationPtr& inner) {
  {
    MutexLock lock(state_mutex_);
    inner_ = inner;
  }
  AtEnd([inner](const absl::Status&) { inner->Cancel(); });
}

std::string Operation::Awaited() const {
  OperationPtr inner;
  {
    MutexLock lock(state_mutex_);
    inner = inner_.lock();
  }
  if (inner != nullptr && !inner->ended()) return inner->Awaited();
  // One that is only slow must not hide one that has hung. A server may have several sessions.
  std::map<std::string, std::string> awaited;
  MutexLock lock(state_mutex_);
  for (size_t i = 0; round_ != nullptr && i < round_->open.size(); ++i) {
    const auto [server, call] = round_->open[i];
    const ClientSession& session = *client_.sessions[server];
    if (call != 0) awaited[session.address()] = session.Describe();
  }
  if (awaited.empty()) return "an earlier call or the GPU stream";
  return absl::StrJoin(awaited, " and ",
                       [](std::string* out, const auto& one) { out->append(one.second); });
}

void Operation::Expire() {
  expired_ = true;
  Fail(DeadlineExceeded(verb_, " did not finish in ", FormatSeconds(timeout_), "; it waited for ",
                        Awaited()));
}

}  // namespace sluice
