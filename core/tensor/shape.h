#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

namespace sluice {

inline constexpr size_t kMaxRank = 32;
inline constexpr size_t kMaxLoDLevels = 16;

// The most common come first.
inline constexpr std::array kEveryDType = {
    DType::kFloat32,   DType::kInt64,     DType::kFloat16, DType::kBFloat16,   DType::kFloat64,
    DType::kInt32,     DType::kInt16,     DType::kInt8,    DType::kUInt8,      DType::kBool,
    DType::kUInt16,    DType::kUInt32,    DType::kUInt64,  DType::kFloat8E4M3, DType::kFloat8E5M2,
    DType::kComplex64, DType::kComplex128};

// These check a dtype that came from the wire, from a file or from Python.
absl::StatusOr<DType> DTypeFromNumber(int64_t number);
absl::StatusOr<DType> DTypeFromName(std::string_view name);

// Whether Sluice does no arithmetic on it. Release 1 knows none of these.
inline bool IsOnlyStored(DType dtype) { return dtype > DType::kBFloat16; }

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

// The dense tensor, or the values of SelectedRows. Null for an NCCL id.
inline const LoDTensor* ElementsOf(const Variable& variable) {
  const auto* sparse = std::get_if<SelectedRows>(&variable);
  return sparse != nullptr ? &sparse->value() : std::get_if<LoDTensor>(&variable);
}

// Returns a view of rows [begin, end) of `tensor`, without LoD. The rows must exist.
LoDTensor SliceRows(const LoDTensor& tensor, int64_t begin, int64_t end);

}  // namespace sluice
