#include "transport/event_queue.h"

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <utility>

namespace sluice {

GrpcEventQueue::GrpcEventQueue(std::unique_ptr<grpc::CompletionQueue> queue)
    : queue_(std::move(queue)) {}

GrpcEventQueue::~GrpcEventQueue() = default;

bool GrpcEventQueue::Next(void*& tag, bool& ok) { return queue_->Next(&tag, &ok); }

bool GrpcEventQueue::TryNext(void*& tag, bool& ok) {
  return queue_->AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
         grpc::CompletionQueue::GOT_EVENT;
}

void GrpcEventQueue::Post(std::function<void()> task) {
  const auto alarm = std::make_shared<grpc::Alarm>();
  alarm->Set(queue_.get(), gpr_time_0(GPR_CLOCK_MONOTONIC),
             Tag([alarm, task = std::move(task)](bool) { task(); }));
}

void GrpcEventQueue::Shutdown() { queue_->Shutdown(); }

}  // namespace sluice
