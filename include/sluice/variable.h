#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/tensor.h"

namespace sluice {

// Some rows of a matrix of `height` rows: value row i belongs to row rows()[i]. Rows may repeat.
// Height 0 means no bound, and then any 64-bit id is a row.
class SelectedRows {
 public:
  SelectedRows() = default;

  // Fails if `value` has another number of rows, or a row is outside the height.
  static absl::StatusOr<SelectedRows> Create(std::vector<int64_t> rows, int64_t height,
                                             LoDTensor value);
  // The same without a copy. `rows` holds int64 in host memory and must not change afterwards.
  static absl::StatusOr<SelectedRows> Wrap(Buffer rows, int64_t height, LoDTensor value);

  std::span<const int64_t> rows() const {
    return {reinterpret_cast<const int64_t*>(rows_.data()), rows_.size() / sizeof(int64_t)};
  }
  const Buffer& rows_buffer() const { return rows_; }
  int64_t height() const { return height_; }
  const LoDTensor& value() const { return value_; }

 private:
  Buffer rows_;
  int64_t height_ = 0;
  LoDTensor value_;
};

// The bytes of an ncclUniqueId. Builds without CUDA carry it too.
struct NcclId {
  bool operator==(const NcclId&) const = default;

  std::array<std::byte, 128> bytes{};
};

using Variable = std::variant<LoDTensor, SelectedRows, NcclId>;

// In the order of Variable's alternatives.
enum class VariableKind { kLoDTensor, kSelectedRows, kNcclId };

inline VariableKind KindOf(const Variable& variable) {
  return static_cast<VariableKind>(variable.index());
}

// "lod_tensor", "selected_rows" or "nccl_id".
std::string_view NameOf(VariableKind kind);

struct NamedVariable {
  std::string name;
  Variable value;
};

}  // namespace sluice
