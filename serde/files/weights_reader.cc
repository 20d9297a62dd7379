#include "serde/files/weights_reader.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/name_filter.h"
#include "serde/files/weights_writer.h"

namespace sluice {
namespace {

constexpr int64_t kBatchBytes = 16 * kMiB;

TensorRecord RowsOfRecord(TensorRecord record, int64_t begin, int64_t end) {
  const size_t row_bytes = RowWidth(record.dims) * SizeOf(record.dtype);
  record.elements = record.elements.subspan(begin * row_bytes, (end - begin) * row_bytes);
  record.dims[0] = end - begin;
  return record;
}

absl::Status CheckIdsFit(const TensorRecord& values, const TensorRecord& ids) {
  const Dims expected = {RowCount(values.dims)};
  if (ids.dtype == DType::kInt64 && ids.dims == expected) return absl::OkStatus();
  return InvalidArgument(Quote(ids.name), " is ", FormatShape(ids.dtype, ids.dims),
                         ", but the ids of ", Quote(values.name), " must be ",
                         FormatShape(DType::kInt64, expected));
}

bool IsFiniteFloat32(const LoDTensor& tensor) {
  return std::ranges::all_of(tensor.span<const float>(), [](float x) { return std::isfinite(x); });
}

absl::Status CheckFiniteRows(const SelectedRows& rows) {
  if (IsFiniteFloat32(rows.value())) return absl::OkStatus();
  int64_t row = 0;
  while (IsFiniteFloat32(SliceRows(rows.value(), row, row + 1))) ++row;
  return InvalidArgument("the row of id ", rows.rows()[row], " holds NaN or infinity");
}

}  // namespace

absl::StatusOr<WeightsReader> WeightsReader::Open(const std::string& path,
                                                  const std::vector<std::string>& names) {
  ASSIGN_OR_RETURN(TensorFile file, TensorFile::Open(path));
  if (file.format() != FileFormat::kSafetensors && file.format() != FileFormat::kNpz) {
    return InvalidArgument(path, ": only safetensors and .npz can be imported, and this is ",
                           NameOf(file.format()), ", which has no names");
  }
  WeightsReader reader(std::move(file));
  RETURN_IF_ERROR(Annotate(reader.FindEntries(names), path));
  for (Entry& entry : reader.entries_) {
    RETURN_IF_ERROR(Annotate(reader.ChooseRole(entry), path, ": ", Quote(entry.name)));
  }
  return reader;
}

absl::Status WeightsReader::FindEntries(const std::vector<std::string>& names) {
  std::map<std::string, TensorRecord> left;
  for (const TensorRecord& record : file_.records()) left[record.name] = record;
  NameFilter filter(names);
  // A variable's name sorts before those of its ids and offsets.
  while (!left.empty()) {
    const auto first = left.extract(left.begin());
    Entry entry = {.name = first.key(), .values = first.mapped()};
    const bool wanted = filter.Takes(entry.name);
    if (const auto ids = left.extract(NameOfIds(entry.name))) entry.ids = ids.mapped();
    LoD& lod = entry.values.lod;
    while (const auto level = left.extract(NameOfOffsets(entry.name, lod.size()))) {
      ASSIGN_OR_RETURN(const LoDTensor offsets, ViewTensor(level.mapped()));
      if (offsets.dtype() != DType::kInt64) {
        return InvalidArgument("the offsets ", Quote(level.key()), " must be int64");
      }
      lod.emplace_back(offsets.span<const int64_t>().begin(), offsets.span<const int64_t>().end());
    }
    if (wanted) entries_.push_back(std::move(entry));
  }
  RETURN_IF_ERROR(filter.CheckAllFound());
  return entries_.empty() ? NotFound("it has no tensors") : absl::OkStatus();
}

absl::Status WeightsReader::ChooseRole(Entry& entry) const {
  RETURN_IF_ERROR(CheckPath(entry.name));
  const TensorRecord& values = entry.values;
  for (const absl::Status& fault :
       {values.fault, entry.ids ? entry.ids->fault : absl::OkStatus()}) {
    if (!fault.ok()) return InvalidArgument(fault.message(), "; choose the others by their names");
  }
  RETURN_IF_ERROR(CheckLoD(values.lod, values.dims));
  if (entry.ids) RETURN_IF_ERROR(CheckIdsFit(values, *entry.ids));
  const bool can_train = values.dtype == DType::kFloat32 && values.lod.empty();
  if (can_train && entry.ids && values.dims.size() == 2 && values.dims[1] > 0) {
    entry.role = Entry::Role::kTable;
    return CheckTable(entry);
  }
  ASSIGN_OR_RETURN(const Variable whole, ReadWhole(entry));
  if (can_train && !entry.ids && IsFiniteFloat32(std::get<LoDTensor>(whole))) {
    entry.role = Entry::Role::kParameter;
  }
  file_.Unload(values);
  return absl::OkStatus();
}

absl::Status WeightsReader::CheckTable(const Entry& table) const {
  bool ascending = true;
  std::optional<int64_t> last;
  RETURN_IF_ERROR(ReadBatches(table, [&](const SelectedRows& rows) {
    for (const int64_t id : rows.rows()) ascending &= std::exchange(last, id) < id;
    return CheckFiniteRows(rows);
  }));
  if (ascending) return absl::OkStatus();
  RowSorter sorter(/*output=*/"");
  sorter.Begin(/*width=*/0, /*height=*/0);
  RETURN_IF_ERROR(ReadBatches(table, [&](const SelectedRows& rows) {
    return sorter.Add(rows.rows(), rows.value().span<const float>().data(), 0);
  }));
  const absl::Status sorted = sorter.Finish().status();
  return absl::IsDataLoss(sorted) ? InvalidArgument(sorted.message()) : sorted;
}

absl::StatusOr<LoDTensor> WeightsReader::ViewTensor(const TensorRecord& record) const {
  ASSIGN_OR_RETURN(Variable tensor, file_.View(record));
  return std::get<LoDTensor>(std::move(tensor));
}

absl::StatusOr<Variable> WeightsReader::ReadWhole(const Entry& entry) const {
  ASSIGN_OR_RETURN(LoDTensor values, ViewTensor(entry.values));
  if (!entry.ids) return values;
  ASSIGN_OR_RETURN(const LoDTensor ids, ViewTensor(*entry.ids));
  return SelectedRows::Wrap(ids.buffer(), /*height=*/0, std::move(values));
}

absl::Status WeightsReader::ReadBatches(
    const Entry& table, absl::FunctionRef<absl::Status(const SelectedRows&)> use) const {
  const Dims& dims = table.values.dims;
  // In Fortran's order, a row's elements lie all over the array.
  const int64_t batch = std::max<int64_t>(
      1, table.values.column_major ? dims[0] : kBatchBytes / sizeof(float) / (dims[1] + 2));
  for (int64_t begin = 0; begin < dims[0]; begin += batch) {
    const int64_t end = std::min(begin + batch, dims[0]);
    const Entry part = {.values = RowsOfRecord(table.values, begin, end),
                        .ids = RowsOfRecord(*table.ids, begin, end)};
    ASSIGN_OR_RETURN(const Variable rows, ReadWhole(part));
    RETURN_IF_ERROR(use(std::get<SelectedRows>(rows)));
    file_.Unload(part.values);
    file_.Unload(*part.ids);
  }
  return absl::OkStatus();
}

}  // namespace sluice
