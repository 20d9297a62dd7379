#include "sluice/variable.h"

#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<SelectedRows> SelectedRows::Create(std::vector<int64_t> rows, int64_t height,
                                                  LoDTensor value) {
  return Wrap(LoDTensor::FromVector(std::move(rows)).buffer(), height, std::move(value));
}

absl::StatusOr<SelectedRows> SelectedRows::Wrap(Buffer rows, int64_t height, LoDTensor value) {
  if (rows.place().is_cuda()) return InvalidArgument("the row list must be in host memory");
  if (rows.size() % sizeof(int64_t) != 0) {
    return InvalidArgument("a row list of ", rows.size(), " bytes is not a whole number of int64");
  }
  if (height < 0) return InvalidArgument("height ", height, " is negative");
  if (!value.lod().empty()) return InvalidArgument("the value of SelectedRows cannot have LoD");
  const auto count = static_cast<int64_t>(rows.size() / sizeof(int64_t));
  if (value.dims().empty() || value.dims()[0] != count) {
    return InvalidArgument(count, " rows are listed but the value has dims ",
                           FormatDims(value.dims()));
  }
  SelectedRows result;
  result.rows_ = std::move(rows);
  result.height_ = height;
  result.value_ = std::move(value);
  if (height == 0) return result;
  for (const int64_t row : result.rows()) {
    if (row < 0 || row >= height) return OutOfRange("row ", row, " is outside height ", height);
  }
  return result;
}

std::string_view NameOf(VariableKind kind) {
  constexpr std::array<std::string_view, 3> kNames = {"lod_tensor", "selected_rows", "nccl_id"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace sluice
