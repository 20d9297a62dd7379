#pragma once

#include "absl/status/statusor.h"
#include "sluice/server.h"

namespace grpc {
class ServerContext;
}

namespace sluice {

enum class Access { kRead, kWrite };

// Refuses a set-up that would let strangers in, or that mixes up its tokens.
absl::Status CheckAccessOptions(const ServerOptions& options);

// What the call's token allows.
absl::StatusOr<Access> Authenticate(const ServerOptions& options,
                                    const grpc::ServerContext& context);

}  // namespace sluice
