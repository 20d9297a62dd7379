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

bool HasExpired(const std::pair<const std::string, std::weak_ptr<void>>& entry) {
  return entry.second.expired();
}

}  // namespace

void HeldPushes::Hold(const CallPtr& push, uint64_t ticket, WaitQueue::Resume next) {
  const std::string topic = TopicOfPush(*push, ticket);
  absl::Status status;
  bool committed = false;
  {
    const auto parked = std::make_shared<WaitQueue::Resume>(std::move(next));
    auto explain = [](const Call& late) {
      return DeadlineExceeded("the push did not reach all of its servers in ",
                              FormatSeconds(late.timeout));
    };
    MutexLock lock(mutex_);
    std::erase_if(held_, HasExpired);
    std::erase_if(committed_, HasExpired);
    committed = committed_.contains(topic);
    status =
        waiting_.Park(topic, {push, [parked](const CallPtr& call) { (*parked)(call); }, explain});
    held_[topic] = parked;
  }
  status.ok() ? waiting_.Wake(committed ? topic : TopicOfQuestion(topic)) : push->Finish(status);
}

// A push may be sent again to a new primary, and then needs its commit again. So a primary keeps
// that unanswered, until the client has the push's answer and cancels it.
void HeldPushes::Commit(const CallPtr& call, const std::string& topic) {
  bool parked = false;
  if (journal_.leads()) {
    const auto mark = std::make_shared<bool>();
    auto explain = [mark](const Call&) { return absl::OkStatus(); };
    MutexLock lock(mutex_);
    std::erase_if(committed_, HasExpired);
    committed_[topic] = mark;
    parked = waiting_.Park(topic + '!', {call, nullptr, explain}).ok();
  }
  waiting_.Wake(topic);
  if (!parked) call->Finish();
}

void HeldPushes::Serve(const CallPtr& call, const ConfirmCommand& confirm) {
  const std::string topic = TopicOfPush(*call, confirm.ticket);
  if (confirm.commit) return Commit(call, topic);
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
