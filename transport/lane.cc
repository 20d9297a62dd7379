#include "transport/lane.h"

#include "transport/event_loop.h"

namespace sluice {

Lane::Lane(EventLoop& loop) : loop_(loop), keep_loop_alive_(loop.KeepAlive()) {}

void* Lane::Hold(Callback done) {
  return Tag([self = shared_from_this(), done = std::move(done)](bool ok) { done(ok); });
}

std::function<void()> ServerLane::Breaker() {
  return [weak = weak_from_this()] {
    if (const std::shared_ptr<Lane> lane = weak.lock()) lane->Cancel();
  };
}

}  // namespace sluice
