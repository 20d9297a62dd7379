#pragma once

#include <memory>
#include <vector>

#include "server/engine.h"
#include "server/rpc/memory_account.h"
#include "transport/link.h"

namespace sluice {

// A push whose payload comes in chunks, from its head to its answer. It has the chunks checked and
// streamed as they land, and sends the early answers on the link. Thread-safe.
class StreamedCall : public std::enable_shared_from_this<StreamedCall> {
 public:
  // An open link keeps `account` alive.
  StreamedCall(std::weak_ptr<Link> link, MemoryAccount& account, uint64_t call);

  // `buffer` has the request's `blobs`, and no chunk yet.
  void Watch(Engine& engine, const Caller& caller, const v1::Request& request,
             std::span<const Buffer> blobs, ReceiveBuffer& buffer);
  // Once the payload is whole: whether its gradients have all been found finite.
  bool known_finite() const { return known_finite_; }

  // Takes out of `reply` what an early answer has sent already, and returns the bytes of that.
  // No early answer begins afterwards.
  uint64_t Conclude(Reply& reply);

 private:
  class Answer;
  class Answers;

  // The stream holds these, and so must not be able to destroy `entry_` through them.
  const std::shared_ptr<Answers> answers_;
  std::atomic<bool> known_finite_ = false;

  Mutex mutex_;
  std::shared_ptr<StepStream::Entry> entry_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
