#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "sluice/executor.h"

namespace sluice {
namespace {

int64_t SamplesIn(const LoDTensor& tensor) {
  return tensor.lod().empty() ? tensor.dims()[0] : static_cast<int64_t>(tensor.lod()[0].size()) - 1;
}

absl::StatusOr<LoDTensor> SliceSamples(const LoDTensor& tensor, uint64_t begin, uint64_t end) {
  LoD lod;
  for (const std::vector<uint64_t>& level : tensor.lod()) {
    std::vector<uint64_t>& offsets = lod.emplace_back();
    for (uint64_t i = begin; i <= end; ++i) offsets.push_back(level[i] - level[begin]);
    begin = level[begin];
    end = level[end];
  }
  LoDTensor slice = SliceRows(tensor, static_cast<int64_t>(begin), static_cast<int64_t>(end));
  RETURN_IF_ERROR(slice.SetLoD(std::move(lod)));
  return slice;
}

}  // namespace

absl::StatusOr<std::vector<Feed>> SplitBatch(const std::vector<NamedVariable>& batch, int parts) {
  if (parts < 1) return InvalidArgument("cannot split a batch into ", parts, " parts");
  std::vector<Feed> feeds(parts);
  std::optional<int64_t> samples;
  for (const NamedVariable& variable : batch) {
    const auto* tensor = std::get_if<LoDTensor>(&variable.value);
    if (tensor == nullptr || tensor->dims().empty()) {
      return InvalidArgument("cannot split ", Quote(variable.name), ": it is not a tensor of rows");
    }
    const int64_t count = SamplesIn(*tensor);
    if (count != samples.value_or(count)) {
      return InvalidArgument(Quote(variable.name), " has ", count, " samples but ",
                             Quote(batch.front().name), " has ", *samples);
    }
    samples = count;
    for (int part = 0; part < parts; ++part) {
      const int64_t begin = count * part / parts;
      const int64_t end = count * (part + 1) / parts;
      ASSIGN_OR_RETURN(LoDTensor slice, SliceSamples(*tensor, begin, end));
      feeds[part].variables.push_back({variable.name, std::move(slice)});
      feeds[part].samples = end - begin;
    }
  }
  return feeds;
}

}  // namespace sluice
