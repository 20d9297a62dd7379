#include "executor/ops/local_table.h"

#include <algorithm>

#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "executor/ops/device.h"
#include "executor/ops/update.h"

namespace sluice::ops {
namespace {

// Where a kernel can read `values`: the vector itself on the CPU, so it must stay alive.
absl::StatusOr<const int32_t*> IndexesOnPlace(const OpContext& context,
                                              std::vector<int32_t>& values,
                                              executor::Recycler& memory) {
  if (!context.place().is_cuda()) return values.data();
  const auto count = static_cast<int64_t>(values.size());
  ASSIGN_OR_RETURN(const LoDTensor copy, memory.Allocate(DType::kInt32, {count}, context.place()));
  const Buffer source(values.data(), copy.buffer().size(), Place::Host(), nullptr);
  RETURN_IF_ERROR(executor::QueueCopy(copy.buffer(), source, context.stream()));
  return copy.span<int32_t>().data();
}

// Turns the slots of n rows into the `slots` and then the `next` of UpdateRows.
void ChainRepeats(std::vector<int32_t>& indexes, std::vector<int32_t>& chain_ends) {
  const auto count = static_cast<int32_t>(indexes.size());
  indexes.resize(2 * indexes.size(), -1);
  for (int32_t row = 0; row < count; ++row) {
    const int32_t previous = std::exchange(chain_ends[indexes[row]], row);
    if (previous < 0) continue;
    indexes[count + previous] = row;
    indexes[row] = -1;
  }
  for (int32_t row = 0; row < count; ++row) {
    if (indexes[row] >= 0) chain_ends[indexes[row]] = -1;
  }
}

}  // namespace

absl::StatusOr<LocalTable> LocalTable::Create(Options options, const std::vector<Place>& places) {
  ASSIGN_OR_RETURN(const Rule rule, RuleOf(options.optimizer, 1));
  const int64_t stride = options.width * (1 + rule.kind);
  LocalTable table(std::move(options), stride);
  for (const Place place : places) table.copies_.push_back({place});
  return table;
}

Op LocalTable::Lookup(const std::string& ids, const std::string& rows, bool read_only) {
  return {
      "look up " + options_.name, {ids}, {rows, token()}, [this, read_only](OpContext& context) {
        return RunLookup(context, read_only);
      }};
}

Op LocalTable::Update(const std::string& step) {
  return {"update " + options_.name,
          {GradientOf(options_.name), step},
          {token()},
          [this](OpContext& context) { return RunUpdate(context); }};
}

absl::Status LocalTable::RunLookup(OpContext& context, bool read_only) {
  Copy& copy = copies_.at(context.place_index());
  ASSIGN_OR_RETURN(const LoDTensor* ids, InputTensor(context, 0, DType::kInt64, Place::Host()));
  ASSIGN_OR_RETURN(const Matrix out, OutputMatrix(context, 0, ids->numel(), options_.width));
  const size_t held = copy.ids.size();
  ASSIGN_OR_RETURN(copy.latest_slots, FindOrAdd(copy, ids->span<int64_t>(), context.stream()));
  copy.latest_ids = read_only ? Buffer() : ids->buffer();
  if (read_only) Truncate(copy, held);
  ASSIGN_OR_RETURN(const int32_t* slots,
                   IndexesOnPlace(context, copy.latest_slots, copy.lookup_indexes));
  return Launch(context, out.grid(),
                CopyColumns{Matrix(copy.rows).data, stride_, out.data, out.columns, slots});
}

absl::Status LocalTable::RunUpdate(OpContext& context) {
  Copy& copy = copies_.at(context.place_index());
  ASSIGN_OR_RETURN(const Rule rule, RuleAtInput(options_.optimizer, context, 1));
  const auto* gradient = std::get_if<SelectedRows>(&context.input(0));
  if (gradient == nullptr || gradient->value().dtype() != DType::kFloat32 ||
      RowWidth(gradient->value().dims()) != options_.width) {
    return InvalidArgument("the gradient must be SelectedRows of ", options_.width, " float32");
  }
  const Matrix slopes(gradient->value());
  if (slopes.rows == 0) return absl::OkStatus();
  const Buffer latest = std::exchange(copy.latest_ids, Buffer());
  std::vector<int32_t> indexes = std::move(copy.latest_slots);
  if (latest.data() != gradient->rows_buffer().data() || indexes.size() != slopes.rows) {
    ASSIGN_OR_RETURN(indexes, FindOrAdd(copy, gradient->rows(), context.stream()));
  }
  copy.chain_ends.resize(copy.ids.size(), -1);
  ChainRepeats(indexes, copy.chain_ends);
  ASSIGN_OR_RETURN(const int32_t* slots, IndexesOnPlace(context, indexes, copy.update_indexes));
  return Launch(context, slopes.grid(),
                UpdateRows{rule, slopes.data, slots, slots + slopes.rows, Matrix(copy.rows).data,
                           options_.width});
}

absl::StatusOr<std::vector<int32_t>> LocalTable::FindOrAdd(Copy& copy, std::span<const int64_t> ids,
                                                           Stream stream) const {
  constexpr size_t kLookAhead = 8;
  const size_t held = copy.ids.size();
  if (held + ids.size() > INT32_MAX) {
    return ResourceExhausted("a local table holds ", INT32_MAX, " rows at most; use pservers");
  }
  std::vector<int32_t> slots(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kLookAhead < ids.size()) copy.slots.prefetch(ids[i + kLookAhead]);
    const auto [entry, added] = copy.slots.try_emplace(ids[i], copy.ids.size());
    if (added) copy.ids.push_back(ids[i]);
    slots[i] = entry->second;
  }
  if (absl::Status status = WriteNewRows(copy, held, stream); !status.ok()) {
    Truncate(copy, held);
    return status;
  }
  return slots;
}

absl::Status LocalTable::WriteNewRows(Copy& copy, size_t first, Stream stream) const {
  const auto begin = static_cast<int64_t>(first);
  const auto end = static_cast<int64_t>(copy.ids.size());
  if (begin == end) return absl::OkStatus();
  if (end > copy.rows.dims()[0]) {
    ASSIGN_OR_RETURN(LoDTensor grown,
                     LoDTensor::Allocate(DType::kFloat32, {2 * end, stride_}, copy.place));
    RETURN_IF_ERROR(CopyBytes(SliceRows(grown, 0, begin).buffer(),
                              SliceRows(copy.rows, 0, begin).buffer(), stream));
    copy.rows = std::move(grown);
  }
  std::vector<float> fresh((end - begin) * stride_);
  for (int64_t slot = begin; slot < end; ++slot) {
    options_.initialize(copy.ids[slot], &fresh[(slot - begin) * stride_]);
  }
  return executor::QueueCopy(SliceRows(copy.rows, begin, end).buffer(),
                             LoDTensor::FromVector(std::move(fresh)).buffer(), stream);
}

void LocalTable::Truncate(Copy& copy, size_t rows) {
  for (; copy.ids.size() > rows; copy.ids.pop_back()) copy.slots.erase(copy.ids.back());
}

absl::StatusOr<SelectedRows> LocalTable::Export(bool with_state) const {
  const Copy& copy = copies_.front();
  const auto count = static_cast<int64_t>(copy.ids.size());
  const int64_t width = with_state ? stride_ : options_.width;
  ASSIGN_OR_RETURN(const LoDTensor stored, SliceRows(copy.rows, 0, count).CopyTo(Place::Host()));
  ASSIGN_OR_RETURN(LoDTensor sorted, LoDTensor::Allocate(DType::kFloat32, {count, width}));
  std::vector<int64_t> ids = copy.ids;
  std::sort(ids.begin(), ids.end());
  for (int64_t i = 0; i < count; ++i) {
    std::copy_n(&stored.span<float>()[copy.slots.at(ids[i]) * stride_], width,
                &sorted.span<float>()[i * width]);
  }
  return SelectedRows::Create(std::move(ids), 0, std::move(sorted));
}

absl::Status LocalTable::Import(const SelectedRows& rows) {
  const LoDTensor& value = rows.value();
  const Dims dims = {static_cast<int64_t>(rows.rows().size()), stride_};
  if (value.dtype() != DType::kFloat32 || value.dims() != dims) {
    return InvalidArgument("table ", Quote(options_.name), " needs ",
                           FormatShape(DType::kFloat32, dims), ", not ",
                           FormatShape(value.dtype(), value.dims()));
  }
  for (Copy& copy : copies_) {
    Copy filled{.place = copy.place, .ids = {rows.rows().begin(), rows.rows().end()}};
    for (const int64_t id : filled.ids) {
      if (!filled.slots.try_emplace(id, filled.slots.size()).second) {
        return InvalidArgument("table ", Quote(options_.name), " lists id ", id, " twice");
      }
    }
    ASSIGN_OR_RETURN(filled.rows, value.CopyTo(copy.place));
    copy = std::move(filled);
  }
  return absl::OkStatus();
}

}  // namespace sluice::ops
