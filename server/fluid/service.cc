#include "server/fluid/service.h"

namespace sluice {

std::vector<std::string> FluidService::Methods() { return {}; }

void FluidService::Handle(const std::string& method, const grpc::ByteBuffer&, const Caller&,
                          Deadline, Done done) {
  done(absl::UnimplementedError(method));
}

void FluidService::Drain() {}

}  // namespace sluice
