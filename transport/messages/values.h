#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "sluice/variable.h"

// Variables as sluice.v1 carries them: a description, and blobs of raw bytes.
namespace sluice {

using Values = google::protobuf::RepeatedPtrField<v1::Value>;

inline constexpr int kMaxValuesPerCall = 1 << 18;

void DescribeValue(const std::string& name, const Variable& variable, v1::Value& value);

// Describes each variable in `values`, and returns their blobs, which share the variables' memory.
std::vector<Buffer> EncodeValues(const std::vector<NamedVariable>& variables, Values& values);

inline Dims DimsOf(const v1::Value& value) { return {value.dims().begin(), value.dims().end()}; }

// The size of the value's elements, after checking its kind, dtype and dims.
absl::StatusOr<uint64_t> ElementBytes(const v1::Value& value);

// Gives memory for `size` bytes of values[index]: for its elements, or else for what must be on the
// host (its row list, or an NCCL id).
using BlobAllocator = std::function<absl::StatusOr<Buffer>(int index, size_t size, bool elements)>;

absl::StatusOr<std::vector<Buffer>> AllocateBlobs(const Values& values,
                                                  const BlobAllocator& allocate);

// Builds one variable around its blobs. `rows` counts for SelectedRows only.
absl::StatusOr<Variable> DecodeValue(const v1::Value& value, Buffer elements, Buffer rows);

// Requires the blobs that AllocateBlobs gave for `values`.
absl::StatusOr<std::vector<NamedVariable>> DecodeValues(const Values& values,
                                                        std::vector<Buffer> blobs);

inline uint64_t TotalBytes(const std::vector<Buffer>& blobs) {
  uint64_t bytes = 0;
  for (const Buffer& blob : blobs) bytes += blob.size();
  return bytes;
}

}  // namespace sluice
