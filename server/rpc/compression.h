#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>

#include "absl/status/status.h"
#include "server/rpc/memory_account.h"

namespace sluice {

// Unpacks `message` in place, if its client compressed it. gRPC is told not to, since it would hold
// the result whatever its size. Fails with RESOURCE_EXHAUSTED as soon as that passes `most_bytes`
// or the server's free memory.
absl::Status Decompress(grpc::ByteBuffer& message, MemoryAccount& account, uint64_t most_bytes);

}  // namespace sluice
