#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "serde/slices.h"
#include "sluice/serde.h"

// Decoding in two steps, so that a server can look at a request before it pays for the payload.
namespace sluice {

// The fields of a VariableMessage as stock protobuf would give them, unchecked against each other.
// The payload and the rows still lie in the received slices.
struct MessageFields {
  // Whether any field that describes a variable is set.
  bool has_variable() const {
    return kind != 0 || dtype != 0 || !dims.empty() || lod_levels != 0 || !lod.empty() ||
           height != 0 || payload.remaining() > 0 || rows.remaining() > 0;
  }

  MessageHeader header;
  int32_t kind = 0;
  int32_t dtype = 0;
  Dims dims;
  int64_t lod_levels = 0;
  LoD lod;
  int64_t height = 0;
  SliceReader payload;
  SliceReader rows;
};

// Accepts fields in any order, packed or not, and skips unknown ones.
absl::StatusOr<MessageFields> ParseMessage(const grpc::ByteBuffer& message);

// Checks that the fields agree, and only then allocates host memory from `budget` and copies.
absl::StatusOr<Variable> ReadVariable(const MessageFields& fields, const MemoryBudget& budget);

}  // namespace sluice
