#include "server/training/edit_gate.h"

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr char kEditsTopic[] = "\nedits";

}  // namespace

EditGate::Pass EditGate::AdmitEdit() {
  MutexLock lock(mutex_);
  if (checkpoints_ > 0) return nullptr;
  ++edits_;
  return {this, [this](void*) {
            MutexLock leaving(mutex_);
            if (--edits_ > 0 || checkpoints_ == 0) return;
            workers_.Post({}, [this] { waiting_.Wake(kEditsTopic); });
          }};
}

EditGate::Pass EditGate::AdmitCheckpoint() {
  ++checkpoints_;
  return {this, [this](void*) { --checkpoints_; }};
}

bool EditGate::AwaitEdits(const CallPtr& call, const WaitQueue::Resume& again) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (edits_ == 0) return true;
    auto explain = [](const Call& late) {
      return DeadlineExceeded("another client is still editing a parameter after ",
                              FormatSeconds(late.timeout));
    };
    status = waiting_.Park(kEditsTopic, {call, again, explain});
  }
  if (!status.ok()) call->Finish(status);
  return false;
}

}  // namespace sluice
