#include "server/rpc/streamed_call.h"

#include <algorithm>
#include <utility>

#include "server/rpc/link_memory.h"
#include "transport/messages/values.h"

namespace sluice {

class StreamedCall::Answer final : public EarlyAnswer {
 public:
  Answer(std::weak_ptr<Link> link, uint64_t message, std::vector<Value> values)
      : link_(std::move(link)), message_(message), values_(std::move(values)) {
    for (const Value& value : values_)
      offsets_.push_back(offsets_.back() + BufferOf(value.variable).size());
  }

  void Release(size_t which, uint64_t offset, uint64_t size) override {
    if (const auto link = link_.lock()) link->Release(message_, offsets_[which] + offset, size);
  }

  void Abandon() override {
    std::vector<Value> dropped;
    MutexLock lock(mutex_);
    dropped.swap(values_);
    const std::shared_ptr<Link> link = link_.lock();
    if (link != nullptr && !dropped.empty()) link->Abandon(message_);
  }

  void Flush() override {
    if (const auto link = link_.lock()) link->Flush();
  }

  // If `reply` has this answer's very memory, takes those values out and returns their bytes.
  // Nobody writes to memory that has several owners, so the trainer then gets what it should.
  uint64_t TakeOutOf(Reply& reply) {
    const auto is_in_reply = [&](const Value& value) {
      return value.index < reply.values.size() &&
             BufferOf(reply.values[value.index]).data() == BufferOf(value.variable).data();
    };
    MutexLock lock(mutex_);
    if (values_.empty() || !std::ranges::all_of(values_, is_in_reply)) return 0;
    for (const Value& value : std::exchange(values_, {})) reply.values[value.index].name.clear();
    std::erase_if(reply.values, [](const NamedVariable& value) { return value.name.empty(); });
    reply.response.set_confirms_early(true);
    return offsets_.back();
  }

 private:
  static Buffer BufferOf(const NamedVariable& variable) {
    const auto* tensor = std::get_if<LoDTensor>(&variable.value);
    return tensor != nullptr ? tensor->buffer() : Buffer();
  }

  const std::weak_ptr<Link> link_;
  const uint64_t message_;
  // Where each value begins in the payload, and the end.
  std::vector<uint64_t> offsets_ = {0};

  Mutex mutex_;
  // Empty once it is confirmed or abandoned.
  std::vector<Value> values_ ABSL_GUARDED_BY(mutex_);
};

// A call's early answers, of which only the newest counts.
class StreamedCall::Answers {
 public:
  Answers(std::weak_ptr<Link> link, MemoryAccount& account, uint64_t call)
      : link_(std::move(link)), account_(account), call_(call) {}

  std::shared_ptr<EarlyAnswer> Begin(std::vector<EarlyAnswer::Value> values) {
    const std::shared_ptr<Link> link = link_.lock();
    MutexLock lock(mutex_);
    if (link == nullptr || ended_) return nullptr;
    v1::Frame frame;
    v1::Response& response = *frame.mutable_response();
    response.set_call(call_);
    std::vector<NamedVariable> variables;
    for (const EarlyAnswer::Value& value : values) {
      response.add_early(value.index);
      variables.push_back(value.variable);
    }
    std::vector<Buffer> blobs = EncodeValues(variables, *response.mutable_values());
    LinkMemory::Lend(account_, blobs);
    const uint64_t message = link->EnqueueUnfinished(frame, std::move(blobs)).value_or(0);
    if (message == 0) return nullptr;
    return newest_ = std::make_shared<Answer>(link, message, std::move(values));
  }

  // Returns the newest, or null. None begins afterwards.
  std::shared_ptr<Answer> End() {
    MutexLock lock(mutex_);
    ended_ = true;
    return std::move(newest_);
  }

 private:
  const std::weak_ptr<Link> link_;
  MemoryAccount& account_;
  const uint64_t call_;

  Mutex mutex_;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<Answer> newest_ ABSL_GUARDED_BY(mutex_);
};

StreamedCall::StreamedCall(std::weak_ptr<Link> link, MemoryAccount& account, uint64_t call)
    : answers_(std::make_shared<Answers>(std::move(link), account, call)) {}

void StreamedCall::Watch(Engine& engine, const Caller& caller, const v1::Request& request,
                         std::span<const Buffer> blobs, ReceiveBuffer& buffer) {
  const std::shared_ptr<ArrivingPush> push = ArrivingPush::Of(request, blobs);
  if (push == nullptr) return;
  const std::shared_ptr<StepStream::Entry> entry = engine.stream().Join(
      caller, request.train(), *push,
      [answers = answers_](auto values) { return answers->Begin(std::move(values)); });
  buffer.Observe([self = shared_from_this(), push, entry](uint64_t offset, uint64_t size) {
    const bool finite = push->Check(offset, size);
    if (push->is_finite()) self->known_finite_ = true;
    if (entry != nullptr) finite ? entry->OnArrived(offset, size) : entry->Leave();
  });
  MutexLock lock(mutex_);
  entry_ = entry;
}

uint64_t StreamedCall::Conclude(Reply& reply) {
  const std::shared_ptr<Answer> answer = answers_->End();
  std::shared_ptr<StepStream::Entry> entry;
  {
    MutexLock lock(mutex_);
    entry.swap(entry_);
  }
  if (entry != nullptr) entry->Leave();
  if (answer == nullptr) return 0;
  const uint64_t sent = answer->TakeOutOf(reply);
  answer->Abandon();
  return sent;
}

}  // namespace sluice
