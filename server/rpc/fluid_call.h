#pragma once

#include <memory>
#include <string>

#include "server/fluid/service.h"
#include "server/rpc/access.h"
#include "server/rpc/listener.h"

namespace sluice {

// Reads the request of one call of Fluid's service, has `fluid` handle it, and sends the answer.
// Both messages count against the lane's connection for as long as they are held.
void ServeFluidCall(Engine& engine, FluidService& fluid, const std::string& method,
                    const std::shared_ptr<GrpcServerLane>& lane, Access access);

}  // namespace sluice
