#include "client/call/completion.h"

#include <algorithm>

namespace sluice {
namespace internal {

void Completion::Publish(const absl::Status& status, Versions versions) {
  std::vector<std::function<void(const absl::Status&)>> callbacks;
  {
    MutexLock lock(mutex_);
    done_ = true;
    status_ = status;
    versions_ = std::move(versions);
    callbacks.swap(callbacks_);
  }
  published_.NotifyAll();
  for (const auto& callback : callbacks) callback(status);
}

Pending Finished(const absl::Status& status) {
  auto completion = std::make_shared<Completion>();
  completion->Publish(status);
  return Pending(std::move(completion));
}

}  // namespace internal

absl::Status Pending::Wait() const {
  internal::Completion& state = *completion_;
  if (!state.done_) state.BeforeWait(absl::InfiniteDuration());
  MutexLock lock(state.mutex_);
  while (!state.done_) state.published_.Wait(state.mutex_);
  return state.status_;
}

bool Pending::WaitFor(absl::Duration timeout) const {
  const Deadline deadline = After(timeout);
  internal::Completion& state = *completion_;
  if (!state.done_)
    timeout >= absl::Milliseconds(1) ? state.BeforeWait(timeout) : state.ContinueInBackground();
  MutexLock lock(state.mutex_);
  while (!state.done_ && state.published_.WaitUntil(state.mutex_, deadline)) {
  }
  return state.done_;
}

void Pending::Then(std::function<void(const absl::Status&)> callback) const {
  internal::Completion& state = *completion_;
  state.ContinueInBackground();
  {
    MutexLock lock(state.mutex_);
    if (!state.done_) return state.callbacks_.push_back(std::move(callback));
  }
  callback(Wait());
}

void Pending::Cancel() const { completion_->Cancel(); }

uint64_t Pending::version(std::string_view name) const {
  internal::Completion& state = *completion_;
  MutexLock lock(state.mutex_);
  auto& versions = state.versions_;
  if (state.done_ && !std::exchange(state.versions_sorted_, true)) {
    std::sort(versions.begin(), versions.end());
  }
  const auto after =
      std::upper_bound(versions.begin(), versions.end(), name,
                       [](std::string_view key, const auto& entry) { return key < entry.first; });
  return after != versions.begin() && std::prev(after)->first == name ? std::prev(after)->second
                                                                      : 0;
}

}  // namespace sluice
