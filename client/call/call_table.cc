#include "client/call/call_table.h"

#include <algorithm>
#include <utility>

#include "client/call/early_values.h"
#include "transport/link.h"

namespace sluice {
namespace {

// Bounds what a server must hold for one client's unanswered calls. One call may be larger.
constexpr uint64_t kWindowBytes = 256 * kMiB;
constexpr size_t kWindowCalls = 1024;
// Calls that carry little or nothing may go on to this many.
constexpr size_t kMostCalls = 32768;

}  // namespace

void CallTable::Call::CloseBuffers() {
  if (response_buffer != nullptr) std::exchange(response_buffer, nullptr)->Close();
  if (early != nullptr) std::exchange(early, nullptr)->Close();
}

bool CallTable::AnyPulls() const {
  return std::ranges::any_of(calls_, [](const auto& entry) {
    return entry.second->head.request().train().pull_size() > 0;
  });
}

uint64_t CallTable::Add(const CallPtr& call, const absl::Status& refusal) {
  v1::Request& request = *call->head.mutable_request();
  call->id = ++last_call_;
  request.set_call(call->id);
  if (!refusal.ok()) {
    failures_.emplace_back(call, refusal);
    return call->id;
  }
  calls_.emplace_hint(calls_.end(), call->id, call);
  if (request.ordered() && call->traits.writes) last_ordered_write_ = call->id;
  // Small calls that need no order overtake the bulk data that waits for room.
  const bool overtakes = !request.ordered() && call->bytes <= 4 * kKiB;
  if (overtakes && link_ != nullptr && sent_calls_ < kMostCalls) {
    Send(call);
  } else {
    queued_.push_back(call->id);
  }
  return call->id;
}

void CallTable::Send(const CallPtr& call) {
  call->head.mutable_request()->set_timeout_ms(std::max<int64_t>(
      1, absl::ToInt64Milliseconds(absl::Ceil(Until(call->deadline), absl::Milliseconds(1)))));
  call->head.clear_message();
  call->head.clear_chunk_bytes();
  call->head.mutable_forget()->Assign(forget_.begin(), forget_.end());
  const absl::StatusOr<uint64_t> message = link_->Enqueue(call->head, call->blobs);
  if (!message.ok()) {
    failures_.emplace_back(Remove(call->id), message.status());
    return;
  }
  forget_.clear();
  call->sent = call->ever_sent = true;
  call->message = *message;
  trained_ |= call->leaves_state;
  sent_chunks_ |= *message != 0;
  ++sent_calls_;
  sent_bytes_ += call->bytes;
}

void CallTable::Withdraw(Call& call) {
  call.CloseBuffers();
  if (!std::exchange(call.sent, false)) return;
  --sent_calls_;
  sent_bytes_ -= call.bytes;
  if (call.message != 0) link_->Abandon(std::exchange(call.message, 0));
}

bool CallTable::Repeat(const CallPtr& call) {
  if (call->head.request().ordered() && call->id < last_ordered_write_) return false;
  if (call->sent) queued_.push_front(call->id);
  Withdraw(*call);
  return true;
}

void CallTable::SendQueued() {
  for (; link_ != nullptr && !queued_.empty(); queued_.pop_front()) {
    const CallPtr call = Find(queued_.front());
    if (call == nullptr) continue;
    const bool full = sent_bytes_ + call->bytes > kWindowBytes || sent_calls_ >= kWindowCalls;
    // Calls that only wait hold no bytes, and must not block the write that they wait for.
    if ((full && sent_bytes_ > 0) || sent_calls_ >= kMostCalls) return;
    Send(call);
  }
}

void CallTable::SendHeartbeat() {
  if (link_ == nullptr) return;
  v1::Frame frame;
  frame.set_heartbeat(true);
  frame.mutable_forget()->Assign(forget_.begin(), forget_.end());
  forget_.clear();
  link_->Enqueue(frame).IgnoreError();
}

CallTable::CallPtr CallTable::Find(uint64_t id) const {
  const auto found = calls_.find(id);
  return found != calls_.end() ? found->second : nullptr;
}

CallTable::CallPtr CallTable::Remove(uint64_t id) {
  auto node = calls_.extract(id);
  if (!node) return nullptr;
  Call& call = *node.mapped();
  if (call.ever_sent) forget_.push_back(id);
  Withdraw(call);
  return std::move(node.mapped());
}

void CallTable::FailEach(const std::function<absl::Status(const Call&)>& verdict) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const Call& call = *(next++)->second;
    if (absl::Status why = verdict(call); !why.ok()) {
      failures_.emplace_back(Remove(call.id), std::move(why));
    }
  }
}

void CallTable::FailWhere(const std::function<bool(const Call&)>& matches,
                          const absl::Status& why) {
  FailEach([&](const Call& call) { return matches(call) ? why : absl::OkStatus(); });
}

void CallTable::ListUnfinished(v1::Hello& hello) {
  for (const auto& [id, call] : calls_) hello.add_unfinished(id);
  forget_.clear();
}

void CallTable::Detach() {
  link_ = nullptr;
  queued_.clear();
  sent_calls_ = sent_bytes_ = 0;
  sent_chunks_ = false;
  for (const auto& [id, call] : calls_) {
    call->CloseBuffers();
    call->sent = false;
    call->message = 0;
    queued_.push_back(id);
  }
}

}  // namespace sluice
