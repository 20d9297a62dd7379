#include "client/call/operation.h"

#include <utility>

#include "client/call/client_state.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/event_loop.h"

namespace sluice {
namespace {

// A server's own error for a deadline says who was missing, so it gets this long to arrive.
constexpr absl::Duration kWaitForServersReason = absl::Seconds(1);

// After a call this short, the next waiter polls the network itself for as long, which saves the
// two wake-ups of an I/O thread and its own. A busy machine or a far server never gets here.
constexpr absl::Duration kQuickCall = absl::Microseconds(300);

}  // namespace

OperationPtr Operation::Start(internal::ClientState& client, const char* verb,
                              absl::Duration timeout) {
  auto operation = std::make_shared<Operation>(client, verb, timeout);
  {
    MutexLock lock(operation->state_mutex_);
    operation->alarm_ = client.timer.Schedule(After(timeout + kWaitForServersReason),
                                              [operation] { operation->Expire(); });
  }
  if (!client.Register(operation)) operation->Fail(Cancelled("the client was closed"));
  return operation;
}

bool Operation::ended() const {
  MutexLock lock(state_mutex_);
  return ended_;
}

void Operation::Round(std::vector<Exchange> exchanges, OnAnswers on_answers, OnError on_error) {
  auto round = std::make_shared<Progress>();
  round->answers.resize(exchanges.size());
  if (exchanges.empty()) return on_answers(round->answers);
  round->open.resize(exchanges.size());
  round->left = exchanges.size();
  round->on_answers = std::move(on_answers);
  round->on_error = std::move(on_error);
  // Calls are queued under the lock, so that an end on another thread finds every one to cancel.
  std::vector<Connection*> used;
  {
    MutexLock lock(state_mutex_);
    if (ended_) return;
    round_ = round;
    for (size_t i = 0; i < exchanges.size(); ++i) {
      const int server = exchanges[i].server;
      auto done = [self = shared_from_this(), round, i](Answer answer) {
        self->OnAnswer(round, i, std::move(answer));
      };
      used.push_back(client_.connections[server].get());
      round->open[i] = {server, used.back()->Queue(std::move(exchanges[i]), deadline_, done)};
    }
  }
  for (Connection* connection : used) connection->Flush();
}

void Operation::Hasten() {
  std::shared_ptr<void> lease;
  EventLoop* loop = nullptr;
  {
    MutexLock lock(state_mutex_);
    if (ended_) return;
    loop = &client_.dialer->loop();
    if (!client_.calls_are_quick) return loop->WakeNappers();
    lease = loop->Lease();
  }
  loop->Drive([this] { return published(); }, After(kQuickCall));
}

void Operation::Unattended() {
  MutexLock lock(state_mutex_);
  if (!ended_) client_.dialer->loop().WakeNappers();
}

void Operation::set_patience(absl::Duration patience) {
  MutexLock lock(state_mutex_);
  patience_ = patience;
}

void Operation::OnAnswer(const std::shared_ptr<Progress>& round, size_t index, Answer answer) {
  {
    MutexLock lock(state_mutex_);
    if (round != round_) return;
    const bool ok = answer.status.ok();
    const bool waits =
        patience_ > absl::ZeroDuration() && answer.from_server && absl::IsAborted(answer.status);
    round->open[index].second = 0;
    round->answers[index] = std::move(answer);
    if (!ok && !round->failed) round->failed = index;
    if (--round->left > 0 && (ok || waits)) {
      if (round->failed != index) return;
      client_.timer.Cancel(alarm_);
      alarm_ =
          client_.timer.Schedule(std::min(After(patience_), deadline_),
                                 [self = shared_from_this(), round] { self->EndRound(round); });
      return;
    }
  }
  EndRound(round);
}

void Operation::EndRound(const std::shared_ptr<Progress>& round) {
  {
    MutexLock lock(state_mutex_);
    if (round != round_) return;
    // Nothing can end the operation while a call could still write to its destination.
    for (const auto& [server, call] : round->open) client_.connections[server]->Cancel(call);
    round_ = nullptr;
  }
  if (!round->failed) return round->on_answers(round->answers);
  FlushServers(*round);
  const Answer& failed = round->answers[*round->failed];
  round->on_error ? round->on_error(failed) : Fail(failed.status);
}

void Operation::Succeed(const std::function<absl::Status(Versions&)>& deliver) {
  const OperationPtr self = shared_from_this();
  std::shared_ptr<Progress> round;
  std::vector<std::function<void(const absl::Status&)>> hooks;
  Timer::Id alarm;
  {
    MutexLock lock(state_mutex_);
    if (std::exchange(ended_, true)) return;
    round = std::exchange(round_, nullptr);
    hooks.swap(hooks_);
    alarm = alarm_;
  }
  if (round != nullptr) {
    for (const auto& [server, call] : round->open) client_.connections[server]->Cancel(call);
    FlushServers(*round);
  }
  client_.timer.Cancel(alarm);
  client_.calls_are_quick = elapsed() < kQuickCall;
  Versions versions;
  absl::Status status = deliver ? deliver(versions) : absl::OkStatus();
  if (absl::IsAborted(status)) client_.returning = true;
  for (const auto& hook : hooks) hook(status);
  if (TraceRecorder* trace = client_.trace.recorder().IfLeased()) {
    trace->AddSince(began_, verb_, ClientTrace::kCalls, std::string(status.message()));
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

void Operation::FlushServers(const Progress& round) {
  for (const auto& [server, call] : round.open) client_.connections[server]->Flush();
}

void Operation::Expire() {
  std::string awaited = "an earlier call or the GPU stream";
  {
    MutexLock lock(state_mutex_);
    for (size_t i = 0; round_ != nullptr && i < round_->open.size(); ++i) {
      const auto [server, call] = round_->open[i];
      if (call != 0) awaited = client_.connections[server]->Describe();
    }
  }
  Fail(DeadlineExceeded(verb_, " did not finish in ", FormatSeconds(timeout_), "; it waited for ",
                        awaited));
}

}  // namespace sluice
