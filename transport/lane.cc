#include "transport/lane.h"

#include "transport/event_loop.h"

namespace sluice {

void* Lane::Hold(Callback done) {
  return Tag([self = shared_from_this(), done = std::move(done)](bool ok) { done(ok); });
}

}  // namespace sluice
