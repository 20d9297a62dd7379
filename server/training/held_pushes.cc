#include "server/training/held_pushes.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

std::string TopicOfPush(const Call& call, uint64_t ticket) {
  return "\nheld " + std::to_string(call.caller.client) + ' ' + std::to_string(ticket);
}

std::string TopicOfQuestion(const std::string& push_topic) { return push_topic + '?'; }

}  // namespace

void HeldPushes::Hold(const CallPtr& push, uint64_t ticket, WaitQueue::Resume next) {
  const std::string topic = TopicOfPush(*push, ticket);
  absl::Status status;
  {
    const auto parked = std::make_shared<WaitQueue::Resume>(std::move(next));
    auto explain = [](const Call& late) {
      return DeadlineExceeded("the push did not reach all of its servers in ",
                              FormatSeconds(late.timeout));
    };
    MutexLock lock(mutex_);
    std::erase_if(held_, [](const auto& entry) { return entry.second.expired(); });
    status =
        waiting_.Park(topic, {push, [parked](const CallPtr& call) { (*parked)(call); }, explain});
    held_[topic] = parked;
  }
  status.ok() ? waiting_.Wake(TopicOfQuestion(topic)) : push->Finish(status);
}

void HeldPushes::Serve(const CallPtr& call, const ConfirmCommand& confirm) {
  const std::string topic = TopicOfPush(*call, confirm.ticket);
  if (confirm.commit) {
    waiting_.Wake(topic);
    return call->Finish();
  }
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (const auto found = held_.find(topic); found == held_.end() || found->second.expired()) {
      auto explain = [](const Call& late) {
        return DeadlineExceeded("the push did not begin in ", FormatSeconds(late.timeout));
      };
      status = waiting_.Park(TopicOfQuestion(topic),
                             {call, [](const CallPtr& woken) { woken->Finish(); }, explain});
      if (status.ok()) return;
    }
  }
  call->Finish(status);
}

}  // namespace sluice
