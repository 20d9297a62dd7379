#include "core/tensor/box.h"

#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

bool Overlap(const Box& a, const Box& b) {
  for (size_t i = 0; i < a.dims.size(); ++i) {
    if (a.offsets[i] >= b.offsets[i] + b.dims[i] || b.offsets[i] >= a.offsets[i] + a.dims[i])
      return false;
  }
  return true;
}

}  // namespace

int64_t Box::numel() const { return RowCount(dims) * RowWidth(dims); }

std::optional<Box> Box::InRows(int64_t begin, int64_t end) const {
  Box cut = *this;
  if (!dims.empty()) {
    cut.offsets[0] = std::max(offsets[0], begin) - begin;
    cut.dims[0] = std::min(offsets[0] + dims[0], end) - begin - cut.offsets[0];
  }
  return cut.numel() > 0 ? std::optional(std::move(cut)) : std::nullopt;
}

std::string Box::ToString() const {
  std::string text;
  for (size_t i = 0; i < dims.size(); ++i)
    text += Cat(i > 0 ? ", " : "", offsets[i], ":", offsets[i] + dims[i]);
  return '[' + text + ']';
}

absl::Status CheckBox(const Box& box, const Dims& whole) {
  bool fits = box.offsets.size() == whole.size() && box.dims.size() == whole.size();
  for (size_t i = 0; fits && i < whole.size(); ++i)
    fits = box.offsets[i] >= 0 && box.dims[i] >= 0 && box.dims[i] <= whole[i] - box.offsets[i];
  if (fits) return absl::OkStatus();
  return InvalidArgument("a slice of ", FormatDims(box.dims), " at ", FormatDims(box.offsets),
                         " is not inside ", FormatDims(whole));
}

absl::Status CheckTiling(std::vector<Box> boxes, const Dims& whole) {
  // Boxes that share rows are compared in pairs.
  constexpr size_t kMostBoxes = 16384;
  if (boxes.size() > kMostBoxes)
    return InvalidArgument(boxes.size(), " slices are more than the limit of ", kMostBoxes);
  for (const Box& box : boxes) RETURN_IF_ERROR(CheckBox(box, whole));
  std::erase_if(boxes, [](const Box& box) { return box.numel() == 0; });
  std::ranges::sort(boxes);
  int64_t covered = 0;
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    for (auto later = box + 1; later != boxes.end(); ++later) {
      if (!whole.empty() && later->offsets[0] >= box->offsets[0] + box->dims[0]) break;
      if (Overlap(*box, *later)) {
        return InvalidArgument("the slices ", box->ToString(), " and ", later->ToString(),
                               " overlap");
      }
    }
    covered += box->numel();
  }
  if (covered == Box::All(whole).numel()) return absl::OkStatus();
  return InvalidArgument("the slices have only ", covered, " of the elements of ",
                         FormatDims(whole));
}

BoxRuns::BoxRuns(DType dtype, const Dims& whole, const Box& box) : run_bytes_(SizeOf(dtype)) {
  uint64_t stride = run_bytes_;
  for (size_t i = whole.size(); i-- > 0;) {
    first_byte_ += box.offsets[i] * stride;
    if (run_bytes_ == stride && count_ == 1) {
      run_bytes_ *= box.dims[i];
    } else {
      steps_.push_back({static_cast<uint64_t>(box.dims[i]), stride});
      count_ *= box.dims[i];
    }
    stride *= whole[i];
  }
  if (run_bytes_ == 0) count_ = 0;
}

uint64_t BoxRuns::Start(uint64_t run) const {
  uint64_t start = first_byte_;
  for (const Step& step : steps_) {
    start += run % step.count * step.stride;
    run /= step.count;
  }
  return start;
}

void BoxRuns::Gather(const std::byte* tensor, uint64_t first, uint64_t size, std::byte* to) const {
  for (const uint64_t end = first + size; first < end;) {
    const uint64_t within = first % run_bytes_;
    const uint64_t taken = std::min(run_bytes_ - within, end - first);
    to = std::copy_n(tensor + Start(first / run_bytes_) + within, taken, to);
    first += taken;
  }
}

void BoxRuns::Scatter(const std::byte* from, std::byte* tensor) const {
  for (uint64_t run = 0; run < count_; ++run)
    std::memcpy(tensor + Start(run), from + run * run_bytes_, run_bytes_);
}

}  // namespace sluice
