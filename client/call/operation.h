#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/call/completion.h"
#include "client/call/exchange.h"
#include "core/thread/timer.h"

namespace sluice {

namespace internal {
struct ClientState;
}

// One call of the Client's user: rounds of exchanges with servers, under one deadline. It ends
// once, by Succeed, Fail, Cancel, its deadline or the client's end. Thread-safe.
class Operation final : public internal::Completion,
                        public std::enable_shared_from_this<Operation> {
 public:
  // The answers are in the order of the exchanges.
  using OnAnswers = std::function<void(std::vector<Answer>& answers)>;
  // In `all`, an exchange that was cancelled has an answer that is not `from_server`.
  using OnError = std::function<void(const Answer& failed, const std::vector<Answer>& all)>;

  // `verb` names the call in the error for its deadline.
  static std::shared_ptr<Operation> Start(internal::ClientState& client, const char* verb,
                                          absl::Duration timeout);

  Operation(internal::ClientState& client, const char* verb, absl::Duration timeout)
      : client_(client), verb_(verb), timeout_(timeout), deadline_(After(timeout)) {}

  internal::ClientState& client() const { return client_; }
  absl::Duration elapsed() const { return Since(began_); }
  absl::Duration remaining() const { return Until(deadline_); }
  bool ended() const;
  // Whether its deadline has passed with no word from what it waited for.
  bool expired() const { return expired_; }

  // Sends the exchanges together. The first error cancels the rest, and goes to `on_error`, or
  // without one ends the operation. Does nothing after the end. One round runs at a time.
  // If any exchange needs a capability that its server lacks, none is sent.
  void Round(std::vector<Exchange> exchanges, OnAnswers on_answers, OnError on_error = nullptr);

  // The check that Round makes. A call of several rounds makes it for the later ones before the
  // first, so that a refusal leaves nothing behind on any server.
  absl::Status CheckCapabilities(const std::vector<Exchange>& exchanges) const;

  // From now on, a server's ABORTED, or its error after it has taken a push, cancels the round's
  // other exchanges only after this long.
  // The round's `on_error` must then end the operation.
  void set_patience(absl::Duration patience);

  // This operation cannot go on before `inner` has ended, so its error for the deadline names what
  // that waits for.
  void WaitsFor(const std::shared_ptr<Operation>& inner);
  // Names a server that has not answered yet.
  std::string Awaited() const;

  // Runs `task` on the client's timer after `delay`, unless the operation has ended by then.
  void Later(absl::Duration delay, std::function<void()> task);

  // Runs `deliver`, unless the operation has ended, and ends with its result.
  void Succeed(const std::function<absl::Status(Versions&)>& deliver = nullptr);
  void Fail(const absl::Status& why);
  void Cancel() override;

  // Runs `hook` at the end, before any waiter wakes and while the client is still alive.
  void AtEnd(std::function<void(const absl::Status&)> hook);
  // Runs `repair` after the hooks if the operation has failed, and lets the waiters wake only when
  // the call that it may start has ended too. If that fails, their error ends with `unrepaired`.
  using Repair = std::function<std::optional<Pending>(const absl::Status&)>;
  void OnFailure(Repair repair, const char* unrepaired);

 private:
  struct RoundState {
    std::vector<Answer> answers;
    // Server and call of each exchange that is not answered yet. The call is 0 otherwise.
    std::vector<std::pair<int, uint64_t>> open;
    size_t left = 0;
    std::optional<size_t> failed;  // The exchange whose error is the round's.
    OnAnswers on_answers;
    OnError on_error;
  };

  void BeforeWait(absl::Duration most) override;
  void ContinueInBackground() override;
  void OnAnswer(const std::shared_ptr<RoundState>& round, size_t index, Answer&& answer);
  void EndRound(const std::shared_ptr<RoundState>& round);
  void FlushServers(const RoundState& round);
  void Expire();

  internal::ClientState& client_;
  const char* const verb_;
  const absl::Duration timeout_;
  const Deadline deadline_;
  const Clock::time_point began_ = Clock::now();
  std::atomic<bool> expired_ = false;

  mutable Mutex state_mutex_;
  Timer::Id expiry_ ABSL_GUARDED_BY(state_mutex_);
  absl::Duration patience_ ABSL_GUARDED_BY(state_mutex_);
  std::weak_ptr<Operation> inner_ ABSL_GUARDED_BY(state_mutex_);
  bool ended_ ABSL_GUARDED_BY(state_mutex_) = false;
  std::shared_ptr<RoundState> round_ ABSL_GUARDED_BY(state_mutex_);
  std::vector<std::function<void(const absl::Status&)>> hooks_ ABSL_GUARDED_BY(state_mutex_);
  Repair repair_ ABSL_GUARDED_BY(state_mutex_);
  const char* unrepaired_ ABSL_GUARDED_BY(state_mutex_) = "";
};

using OperationPtr = std::shared_ptr<Operation>;

}  // namespace sluice
