#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/scope.h"
#include "sluice/variable.h"

// Variables to and from gRPC messages that are valid `sendrecv.VariableMessage`s.
namespace sluice {

// The fields of a message that do not describe its variable.
struct MessageHeader {
  bool operator==(const MessageHeader&) const = default;

  std::string name;
  // In a request, the name that the reply should carry.
  std::string output_name;
  std::string table_name;
  int64_t trainer_id = 0;
  // 1 starts a trace of the server, and 2 stops it.
  int64_t profile = 0;
};

struct DecodedMessage {
  MessageHeader header;
  // Empty for a message that only names something, such as a request to get it.
  std::optional<Variable> value;
};

// The message refers to the memory of host variables and keeps it alive, so do not write to it
// until the message is gone. GPU values are copied to pooled pinned memory, after the work queued
// on `stream`. Fails if the message would reach protobuf's limit of 2 GiB.
absl::StatusOr<grpc::ByteBuffer> Encode(const MessageHeader& header, const Variable& value,
                                        Stream stream = nullptr);

// A message without a variable.
absl::StatusOr<grpc::ByteBuffer> Encode(const MessageHeader& header);

// Copies the payload once, from the message's slices to new memory in `place`.
absl::StatusOr<DecodedMessage> Decode(const grpc::ByteBuffer& message, Place place = Place::Host());

// Sets the variable in `scope` under the message's name. On failure the scope is as it was.
absl::StatusOr<MessageHeader> DecodeInto(const grpc::ByteBuffer& message, const Scope& scope,
                                         Place place = Place::Host());

// Overwrites the elements and LoD of `tensor`, after the work queued on `stream`. Dtype and dims
// must match. A bad message changes nothing.
absl::StatusOr<MessageHeader> DecodeInto(const grpc::ByteBuffer& message, LoDTensor& tensor,
                                         Stream stream = nullptr);

}  // namespace sluice
