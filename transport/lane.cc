#include "transport/lane.h"

#include "absl/strings/str_replace.h"
#include "transport/event_loop.h"

namespace sluice {

Lane::Lane(EventLoop& loop) : loop_(loop), keep_loop_alive_(loop.KeepAlive()) {}

void* Lane::Hold(Callback done) {
  return Tag([self = shared_from_this(), done = std::move(done)](bool ok) { done(ok); });
}

std::string AddressOfGrpcPeer(std::string_view uri) {
  return absl::StrReplaceAll(std::string(uri),
                             {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

std::function<void()> ServerLane::Breaker() {
  return [weak = weak_from_this()] {
    if (const std::shared_ptr<Lane> lane = weak.lock()) lane->Cancel();
  };
}

}  // namespace sluice
