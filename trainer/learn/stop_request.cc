#include "trainer/learn/stop_request.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace sluice::trainer {

StopRequest::StopRequest() {
  sigemptyset(&watched_);
  sigaddset(&watched_, SIGTERM);
  // A shell's background jobs must go on ignoring Ctrl-C.
  struct sigaction interrupt {};
  sigaction(SIGINT, nullptr, &interrupt);
  if (interrupt.sa_handler != SIG_IGN) sigaddset(&watched_, SIGINT);
  pthread_sigmask(SIG_BLOCK, &watched_, nullptr);
  thread_ = std::thread([this] { Watch(); });
}

StopRequest::~StopRequest() {
  closing_ = true;
  // NOLINTNEXTLINE(bugprone-bad-signal-to-kill-thread): it is blocked, and only ends the wait.
  pthread_kill(thread_.native_handle(), SIGTERM);
  thread_.join();
}

void StopRequest::AdoptPeerSignal() {
  int none = 0;
  signal_.compare_exchange_strong(none, SIGTERM);
}

void StopRequest::SetGrace(absl::Duration grace) {
  const MutexLock lock(mutex_);
  allowed_at_ = Clock::now();
  grace_ = grace;
}

bool StopRequest::HasTimeLeft(Clock::time_point signalled) {
  const MutexLock lock(mutex_);
  return Since(std::max(signalled, allowed_at_)) < grace_;
}

void StopRequest::Watch() {
  constexpr timespec kCheckEvery = {.tv_nsec = 10'000'000};
  // Tools such as timeout(1) send one request twice in a row.
  constexpr absl::Duration kSameRequest = absl::Milliseconds(100);
  int received = 0;
  sigwait(&watched_, &received);
  if (closing_) return;
  signal_ = received;
  const Clock::time_point signalled = Clock::now();
  while (HasTimeLeft(signalled)) {
    const bool again = sigtimedwait(&watched_, nullptr, &kCheckEvery) > 0;
    if (closing_) return;
    if (again && Since(signalled) > kSameRequest) break;
  }
  std::fputs("trainer: stopped\n", stderr);
  _exit(128 + received);
}

}  // namespace sluice::trainer
