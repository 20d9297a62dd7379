#pragma once

#include <cstdint>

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

// The id under which the server knows a client. Readers' and writers' never meet, so a reader that
// gives a writer's id gets nothing of that session. 0, which is no id, stays 0.
uint64_t SessionId(uint64_t client, Access access);

}  // namespace sluice
