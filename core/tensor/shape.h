#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "sluice/tensor.h"

namespace sluice {

inline constexpr size_t kMaxRank = 32;
inline constexpr size_t kMaxLoDLevels = 16;

// Checks a dtype's number that came from the wire or from a file.
absl::StatusOr<DType> DTypeFromNumber(int64_t number);

// Fails on too many dims, negative dims and overflow.
absl::StatusOr<uint64_t> ByteSize(DType dtype, const Dims& dims);

absl::Status CheckLoD(const LoD& lod, const Dims& dims);

// A scalar counts as one row.
inline int64_t RowCount(const Dims& dims) { return dims.empty() ? 1 : dims[0]; }

// Returns the number of elements in a row. Requires dims that ByteSize accepts.
inline int64_t RowWidth(const Dims& dims) {
  int64_t width = 1;
  for (size_t i = 1; i < dims.size(); ++i) width *= dims[i];
  return width;
}

// Returns a view of rows [begin, end) of `tensor`, without LoD. The rows must exist.
LoDTensor SliceRows(const LoDTensor& tensor, int64_t begin, int64_t end);

}  // namespace sluice
