#include "core/tensor/shape.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<DType> DTypeFromNumber(int64_t number) {
  for (const DType dtype : kEveryDType) {
    if (static_cast<int64_t>(dtype) == number) return dtype;
  }
  return InvalidArgument("dtype number ", number, " is not supported");
}

absl::StatusOr<DType> DTypeFromName(std::string_view name) {
  for (const DType dtype : kEveryDType) {
    if (NameOf(dtype) == name) return dtype;
  }
  std::string known;
  for (const DType dtype : kEveryDType) (known += ' ') += NameOf(dtype);
  return InvalidArgument("dtype ", name, " is not supported; use one of", known);
}

absl::StatusOr<uint64_t> ByteSize(DType dtype, const Dims& dims) {
  if (dims.size() > kMaxRank) {
    return InvalidArgument(dims.size(), " dims are more than the limit of ", kMaxRank);
  }
  // Dims of zero are left out of the product, so that the size of a row of an accepted shape cannot
  // overflow either.
  auto bytes = static_cast<int64_t>(SizeOf(dtype));
  bool empty = false;
  for (const int64_t dim : dims) {
    if (dim < 0) return InvalidArgument("dims ", FormatDims(dims), " hold a negative size");
    empty |= dim == 0;
    if (dim > 0 && __builtin_mul_overflow(bytes, dim, &bytes)) {
      return InvalidArgument("dims ", FormatDims(dims), " overflow a 64-bit size");
    }
  }
  return empty ? 0 : bytes;
}

absl::Status CheckLoD(const LoD& lod, const Dims& dims) {
  if (lod.size() > kMaxLoDLevels) {
    return InvalidArgument(lod.size(), " LoD levels are more than the limit of ", kMaxLoDLevels);
  }
  if (!lod.empty() && dims.empty()) return InvalidArgument("a scalar cannot have LoD");
  uint64_t below = RowCount(dims);
  for (size_t level = lod.size(); level-- > 0;) {
    const std::vector<uint64_t>& offsets = lod[level];
    if (offsets.empty()) return InvalidArgument("LoD level ", level, " has no offsets");
    if (!std::is_sorted(offsets.begin(), offsets.end())) {
      return InvalidArgument("the offsets of LoD level ", level, " decrease");
    }
    // Offsets need not cover every row: Paddle sends such tensors.
    if (offsets.back() > below) {
      return InvalidArgument("LoD level ", level, " ends at ", offsets.back(), " but there are ",
                             below, level + 1 == lod.size() ? " rows" : " sequences below it");
    }
    below = offsets.size() - 1;
  }
  return absl::OkStatus();
}

LoDTensor SliceRows(const LoDTensor& tensor, int64_t begin, int64_t end) {
  Dims dims = tensor.dims();
  if (!dims.empty()) dims[0] = end - begin;
  const size_t row_bytes = RowWidth(dims) * SizeOf(tensor.dtype());
  return *LoDTensor::Wrap(tensor.dtype(), std::move(dims),
                          tensor.buffer().Slice(begin * row_bytes, (end - begin) * row_bytes));
}

}  // namespace sluice
