#include <utility>

#include "client/call/connection.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/link.h"
#include "transport/messages/spans.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// Bounds what a server must hold for one client's unanswered calls. One call may be larger.
constexpr uint64_t kWindowBytes = 256 * kMiB;
constexpr size_t kWindowCalls = 1024;
// Calls that carry little or nothing may go on to this many.
constexpr size_t kMostCalls = 32768;

absl::Status StatusOf(const v1::Response& response, const std::string& server) {
  if (response.code() == 0) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(response.code()),
          Cat(response.error(), " (server ", server, ")")};
}

}  // namespace

uint64_t Connection::Queue(Exchange exchange, Deadline deadline, Done done) {
  auto call = std::make_shared<Outstanding>();
  v1::Request& request = *call->head.mutable_request() = std::move(exchange.request);
  call->blobs = EncodeValues(exchange.values, *request.mutable_values());
  call->bytes = TotalBytes(call->blobs);
  call->began = Clock::now();
  call->deadline = deadline;
  call->training = request.ordered() || request.has_declare() || request.has_await_trainers() ||
                   request.has_resume();
  call->memory_for = std::move(exchange.memory_for);
  call->done = std::move(done);

  MutexLock lock(mutex_);
  call->id = ++last_call_;
  request.set_call(call->id);
  if (const absl::Status& barred = refusal_.ok() && call->training ? reset_ : refusal_;
      !barred.ok()) {
    failures_.emplace_back(call, barred);
    return call->id;
  }
  calls_.emplace_hint(calls_.end(), call->id, call);
  // Small calls that need no order pass the bulk data that waits for room.
  const bool passes = !request.ordered() && call->bytes <= 4 * kKiB;
  if (passes && link_ != nullptr && sent_calls_ < kMostCalls) {
    Send(call);
  } else {
    queued_.push_back(call->id);
  }
  return call->id;
}

void Connection::Cancel(uint64_t call) {
  if (call == 0) return;
  MutexLock lock(mutex_);
  if (Remove(call) != nullptr) SendHeartbeat();
}

void Connection::Send(const OutstandingPtr& call) {
  call->head.mutable_request()->set_timeout_ms(std::max<int64_t>(
      1, absl::ToInt64Milliseconds(absl::Ceil(Until(call->deadline), absl::Milliseconds(1)))));
  call->head.clear_message();
  call->head.mutable_forget()->Assign(forget_.begin(), forget_.end());
  const absl::StatusOr<uint64_t> message = link_->Enqueue(call->head, call->blobs);
  if (!message.ok()) {
    failures_.emplace_back(Remove(call->id), message.status());
    return;
  }
  forget_.clear();
  call->sent = call->ever_sent = true;
  call->message = *message;
  trained_ |= call->head.request().has_declare() || (call->training && options_.rank);
  ++sent_calls_;
  sent_bytes_ += call->bytes;
  if (*message != 0) OpenBulkLanes();
}

void Connection::SendQueued() {
  for (; link_ != nullptr && !queued_.empty(); queued_.pop_front()) {
    const auto found = calls_.find(queued_.front());
    if (found == calls_.end()) continue;
    const OutstandingPtr call = found->second;
    const bool full = sent_bytes_ + call->bytes > kWindowBytes || sent_calls_ >= kWindowCalls;
    // Calls that only wait hold no bytes, and must not block the write that they wait for.
    if ((full && sent_bytes_ > 0) || sent_calls_ >= kMostCalls) return;
    Send(call);
  }
}

Connection::OutstandingPtr Connection::Remove(uint64_t id) {
  auto node = calls_.extract(id);
  if (!node) return nullptr;
  Outstanding& call = *node.mapped();
  if (call.inbox != nullptr) std::exchange(call.inbox, nullptr)->Close();
  if (call.ever_sent) forget_.push_back(id);
  if (call.sent) {
    --sent_calls_;
    sent_bytes_ -= call.bytes;
    if (call.message != 0) link_->Abandon(call.message);
  }
  return std::move(node.mapped());
}

void Connection::FailWhere(const std::function<bool(const Outstanding&)>& matches,
                           const absl::Status& why) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const Outstanding& call = *(next++)->second;
    if (matches(call)) failures_.emplace_back(Remove(call.id), why);
  }
}

void Connection::SendHeartbeat() {
  if (link_ == nullptr) return;
  v1::Frame frame;
  frame.set_heartbeat(true);
  frame.mutable_forget()->Assign(forget_.begin(), forget_.end());
  forget_.clear();
  link_->Enqueue(frame).IgnoreError();
}

std::shared_ptr<Inbox> Connection::OnResponse(uint64_t epoch, v1::Response response, bool chunked) {
  const uint64_t id = response.call();
  OutstandingPtr call;
  {
    MutexLock lock(mutex_);
    const auto found = calls_.find(id);
    if (epoch != epoch_ || found == calls_.end()) return nullptr;
    call = found->second;
    if (response.code() == 0) call->message = 0;  // Nothing is left to abandon.
    if (chunked) OpenBulkLanes();
  }
  if (response.values().empty()) {
    absl::Status status = StatusOf(response, address());
    Complete(epoch, id, {std::move(status), true, std::move(response)});
    return nullptr;
  }
  absl::StatusOr<std::vector<Buffer>> blobs =
      AllocateBlobs(response.values(), [&](int index, size_t size, bool elements) {
        return elements && call->memory_for ? call->memory_for(response.values(index), index, size)
                                            : Buffer::Allocate(size);
      });
  if (!blobs.ok()) {
    Complete(epoch, id, {blobs.status()});
    return nullptr;
  }
  const Clock::time_point began = trace_.recorder().leased() ? Clock::now() : Clock::time_point();
  auto complete = [this, epoch, id, began,
                   head = std::move(response)](absl::StatusOr<std::vector<Buffer>> filled) mutable {
    if (began != Clock::time_point() && filled.ok()) {
      RecordSpan(began, "receive", TotalBytes(*filled));
    }
    auto values = filled.ok() ? DecodeValues(head.values(), *std::move(filled)) : filled.status();
    if (!values.ok()) return Complete(epoch, id, {values.status()});
    Complete(epoch, id, {absl::OkStatus(), true, std::move(head), *std::move(values)});
  };
  auto inbox = std::make_shared<Inbox>(*std::move(blobs), std::move(complete));
  MutexLock lock(mutex_);
  if (epoch != epoch_ || link_ == nullptr || !calls_.contains(id)) return nullptr;
  return call->inbox = inbox;
}

void Connection::Complete(uint64_t epoch, uint64_t id, Answer answer) {
  OutstandingPtr call;
  {
    MutexLock lock(mutex_);
    if (epoch == epoch_) call = Remove(id);
  }
  if (call == nullptr) return;
  if (trace_.recorder().leased()) {
    RecordSpan(call->began, OpName(call->head.request().op_case()), call->bytes);
  }
  call->blobs.clear();
  call->memory_for = nullptr;
  std::exchange(call->done, nullptr)(std::move(answer));
  Flush();
}

void Connection::SendSpans(v1::Frame frame) {
  {
    MutexLock lock(mutex_);
    if (link_ != nullptr) link_->Enqueue(frame).IgnoreError();
  }
  Flush();
}

void Connection::RecordSpan(Clock::time_point began, std::string name, uint64_t bytes) {
  trace_.recorder().AddSince(began, std::move(name), "server " + address(), FormatBytes(bytes));
}

void Connection::Flush() {
  std::vector<std::pair<OutstandingPtr, absl::Status>> failed;
  std::shared_ptr<Link> link;
  bool hang_up = false;
  {
    MutexLock lock(mutex_);
    SendQueued();
    failed.swap(failures_);
    link = link_;
    hang_up = server_stopping_ && sent_calls_ == 0;
  }
  if (link != nullptr && hang_up) link->Close(Unavailable("it stopped"));
  if (link != nullptr) link->Flush();
  for (auto& [call, why] : failed) call->done({std::move(why)});
}

}  // namespace sluice
