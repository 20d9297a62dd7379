#include "server/replication/answer_gate.h"

namespace sluice {

void AnswerGate::Pass(uint64_t position, std::function<void()> send) {
  {
    MutexLock lock(mutex_);
    if (closed_) return;
    if (position > limit_ || !HasLease()) return void(held_.emplace(position, std::move(send)));
  }
  send();
}

void AnswerGate::Set(uint64_t position, Deadline lease) {
  MutexLock lock(mutex_);
  limit_ = position;
  lease_ = lease;
}

void AnswerGate::Release() {
  Held due;
  {
    MutexLock lock(mutex_);
    while (!held_.empty() && held_.begin()->first <= limit_ && HasLease())
      due.insert(held_.extract(held_.begin()));
  }
  for (const auto& [position, send] : due) send();
}

void AnswerGate::Close() {
  Held freed_after_the_lock;
  MutexLock lock(mutex_);
  closed_ = true;
  freed_after_the_lock.swap(held_);
}

bool AnswerGate::closed() const {
  MutexLock lock(mutex_);
  return closed_;
}

bool AnswerGate::has_lease() const {
  MutexLock lock(mutex_);
  return HasLease();
}

}  // namespace sluice
