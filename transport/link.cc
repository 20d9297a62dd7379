#include "transport/link.h"

#include <utility>

namespace sluice {

void Link::AddLane(std::shared_ptr<Lane> lane, std::unique_ptr<SharedSegment> segment) {
  auto state = std::make_shared<LaneState>();
  state->lane = std::move(lane);
  state->segment = std::move(segment);
  if (state->segment == nullptr) state->window = LaneWindow::Adaptive(options_.chunk_bytes);
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr || lanes_.size() == kMaxLanes) return state->lane->Cancel();
    state->first = lanes_.empty();
    lanes_.push_back(state);
  }
  Read(state);
  Pump(state);
}

void Link::Close(const absl::Status& why) {
  std::shared_ptr<Handler> handler;
  std::vector<LanePtr> lanes;
  std::map<uint64_t, Incoming> incoming;
  std::vector<Parked> parked;
  {
    MutexLock lock(mutex_);
    handler = std::exchange(handler_, nullptr);
    lanes.swap(lanes_);
    incoming.swap(incoming_);
    parked.swap(parked_);
    control_.clear();
    outgoing_.clear();
    unsealed_.clear();
  }
  for (const LanePtr& lane : lanes) lane->lane->Cancel();
  for (const auto& [number, message] : incoming) message.inbox->Close();
  if (handler != nullptr) handler->OnClosed(why);
}

std::shared_ptr<Link::Handler> Link::handler() {
  MutexLock lock(mutex_);
  return handler_;
}

}  // namespace sluice
