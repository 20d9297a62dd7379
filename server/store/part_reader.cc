#include "server/store/part_reader.h"

#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"

namespace sluice {
namespace {

// A narrower row costs less to send than its number does.
constexpr size_t kLeastBytesOfRow = 32;

// Release 1's form of a change: the rows that `delta` touches, if those are at most half.
Variable ChangedRows(const LoDTensor& tensor, const Delta& delta, const MemoryBudget& budget) {
  const int64_t height = RowCount(tensor.dims());
  const size_t row_bytes = tensor.buffer().size() / height;
  if (row_bytes < kLeastBytesOfRow || tensor.dims().empty()) return tensor;
  std::vector<int64_t> rows;
  for (uint64_t block = 0, i = 0; i < delta.changes(); ++i) {
    while (delta.ends()[block] == i) ++block;
    const auto row = static_cast<int64_t>((block * Delta::kUnitsOfBlock + delta.offsets()[i]) *
                                          delta.unit() / row_bytes);
    if (rows.empty() || rows.back() != row) rows.push_back(row);
    if (std::ssize(rows) > height / 2) return tensor;
  }
  Dims dims = tensor.dims();
  dims[0] = std::ssize(rows);
  const absl::StatusOr<LoDTensor> ids = params::AllocateIn(budget, DType::kInt64, {dims[0]});
  const absl::StatusOr<LoDTensor> values = params::AllocateIn(budget, tensor.dtype(), dims);
  // The whole value takes no more memory.
  if (!ids.ok() || !values.ok()) return tensor;
  std::ranges::copy(rows, ids->span<int64_t>().begin());
  std::byte* to = values->buffer().data();
  for (const int64_t row : rows)
    to = std::copy_n(tensor.buffer().data() + row * row_bytes, row_bytes, to);
  return *SelectedRows::Wrap(ids->buffer(), height, *values);
}

absl::StatusOr<FetchedPart> FetchRowsSince(const StagedPart& part, uint64_t since,
                                           const PartResources& resources) {
  FetchedPart fetched = {.changed = part.changed()};
  if (part.changed() <= since) return fetched;
  ASSIGN_OR_RETURN(const auto found, part.DeltaSince(since, Box::All(part.dims()), resources));
  ASSIGN_OR_RETURN(const LoDTensor all, part.Slice(Box::All(part.dims()), resources));
  fetched.value = found ? ChangedRows(all, found->delta, resources.budget) : all;
  return fetched;
}

}  // namespace

absl::StatusOr<FetchedPart> FetchPart(const FetchCommand& fetch, const FetchCommand::Part& wanted,
                                      const Uploads& uploads, const PartResources& resources) {
  const auto lost = [&] { return NotFound("this server has no part of ", Quote(wanted.name)); };
  const Uploads::Part found = uploads.Find(wanted.upload, wanted.name);
  if (found.staged == nullptr && found.saved == nullptr) return lost();
  PartPtr part = found.staged;
  if (part == nullptr) {
    absl::StatusOr<Variable> saved = found.Value(resources);
    if (absl::IsDataLoss(saved.status())) {
      LogWarning(Cat("the newest checkpoint is damaged: ", saved.status().message()));
      return lost();
    }
    RETURN_IF_ERROR(saved.status());
    ASSIGN_OR_RETURN(
        part, StagedPart::Create(wanted.name, *std::move(saved), found.changed, resources.budget));
  }
  FetchedPart fetched = {.changed = part->changed()};
  if (!part->is_dense()) {
    if (wanted.box) return InvalidArgument(Quote(wanted.name), " has no elements to slice");
    ASSIGN_OR_RETURN(fetched.value, part->Value(resources));
    return fetched;
  }
  if (fetch.since != 0 && !uploads.MayBeUndone(wanted.upload, fetch.since))
    return FetchRowsSince(*part, fetch.since, resources);
  const Box box = wanted.box.value_or(Box::All(part->dims()));
  RETURN_IF_ERROR(Annotate(CheckBox(box, part->dims()), Quote(wanted.name)));
  if (const std::optional<uint64_t> since = uploads.VersionOfBase(wanted.upload, fetch.base)) {
    ASSIGN_OR_RETURN(const auto change, part->DeltaSince(*since, box, resources));
    if (change) return FetchedPart{change->delta.AsTensor(), part->changed(), change->checksum};
  }
  ASSIGN_OR_RETURN(fetched.value, part->Slice(box, resources));
  return fetched;
}

}  // namespace sluice
