#include "server/store/staged_part.h"

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "server/store/description_bytes.h"

namespace sluice {
namespace {

// A narrower row costs less to send than its id and its version cost to keep.
constexpr size_t kMinTrackedRowBytes = 32;

std::span<uint64_t> VersionsIn(const Buffer& buffer) {
  return {reinterpret_cast<uint64_t*>(buffer.data()), buffer.size() / sizeof(uint64_t)};
}

}  // namespace

absl::StatusOr<std::shared_ptr<StagedPart>> StagedPart::New(const std::string& name, Variable value,
                                                            uint64_t changed,
                                                            const MemoryBudget& budget) {
  auto part = std::make_shared<StagedPart>();
  ASSIGN_OR_RETURN(part->description_, budget.Hold(DescriptionBytes(name, value)));
  part->value_ = std::move(value);
  part->changed_ = changed;
  return part;
}

absl::StatusOr<PartPtr> StagedPart::Create(const std::string& name, Variable value,
                                           uint64_t changed, const MemoryBudget& budget) {
  ASSIGN_OR_RETURN(PartPtr part, New(name, std::move(value), changed, budget));
  return part;
}

absl::StatusOr<PartPtr> StagedPart::After(const PartPtr& before, const std::string& name,
                                          Variable value, uint64_t version,
                                          const MemoryBudget& budget) {
  ASSIGN_OR_RETURN(const std::shared_ptr<StagedPart> part,
                   New(name, std::move(value), version, budget));
  const auto* now = std::get_if<LoDTensor>(&part->value_);
  const auto* old = before != nullptr ? std::get_if<LoDTensor>(&before->value_) : nullptr;
  if (now == nullptr || old == nullptr || now->dtype() != old->dtype() ||
      now->dims() != old->dims() || now->numel() == 0) {
    return PartPtr(part);
  }
  const std::byte* a = now->buffer().data();
  const std::byte* b = old->buffer().data();
  if (std::memcmp(a, b, now->buffer().size()) == 0) return before;
  const int64_t rows = RowCount(now->dims());
  const size_t row_bytes = now->buffer().size() / rows;
  if (row_bytes < kMinTrackedRowBytes) return PartPtr(part);
  // Without room to track the rows, readers get the whole part.
  part->row_changed_ = budget.Allocate(rows * sizeof(uint64_t)).value_or(Buffer());
  const std::span<uint64_t> changed = VersionsIn(part->row_changed_);
  const std::span<const uint64_t> earlier = VersionsIn(before->row_changed_);
  for (size_t row = 0; row < changed.size(); ++row) {
    const bool same = std::memcmp(a + row * row_bytes, b + row * row_bytes, row_bytes) == 0;
    changed[row] = !same ? version : earlier.empty() ? before->changed_ : earlier[row];
  }
  return PartPtr(part);
}

absl::StatusOr<Variable> StagedPart::ChangesSince(uint64_t since,
                                                  const MemoryBudget& budget) const {
  const std::span<const uint64_t> changed = VersionsIn(row_changed_);
  const int64_t count = std::count_if(changed.begin(), changed.end(),
                                      [since](uint64_t version) { return version > since; });
  if (changed.empty() || count > std::ssize(changed) / 2) return value_;
  const auto& tensor = std::get<LoDTensor>(value_);
  const size_t row_bytes = tensor.buffer().size() / changed.size();
  Dims dims = tensor.dims();
  dims[0] = count;
  const absl::StatusOr<LoDTensor> ids = params::AllocateIn(budget, DType::kInt64, {count});
  const absl::StatusOr<LoDTensor> rows = params::AllocateIn(budget, tensor.dtype(), dims);
  // The whole value takes no more memory.
  if (!ids.ok() || !rows.ok()) return value_;
  size_t next = 0;
  for (size_t row = 0; row < changed.size(); ++row) {
    if (changed[row] <= since) continue;
    ids->span<int64_t>()[next] = static_cast<int64_t>(row);
    std::memcpy(rows->buffer().data() + next++ * row_bytes,
                tensor.buffer().data() + row * row_bytes, row_bytes);
  }
  ASSIGN_OR_RETURN(SelectedRows picked, SelectedRows::Wrap(ids->buffer(), tensor.dims()[0], *rows));
  return Variable(std::move(picked));
}

}  // namespace sluice
