#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/formats.h"
#include "serde/wire.h"

namespace sluice::files {
namespace {

// A tensor's descriptor is a proto2 message.
constexpr uint32_t kDescriptorDType = wire::Tag(1, wire::Type::kVarint);
constexpr uint32_t kDescriptorDim = wire::Tag(2, wire::Type::kVarint);

absl::StatusOr<uint64_t> TakeVarint(Cursor& in) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    ASSIGN_OR_RETURN(const uint8_t byte, in.Number<uint8_t>("the descriptor"));
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return value;
  }
  return InvalidArgument("the descriptor holds a number that never ends");
}

absl::Status TakeVersion(Cursor& in) {
  ASSIGN_OR_RETURN(const uint32_t version, in.Number<uint32_t>("the version"));
  if (version != 0) return InvalidArgument("version ", version, " is not 0");
  return absl::OkStatus();
}

absl::Status ParseDescriptor(Cursor in, TensorRecord& record) {
  bool has_dtype = false;
  while (!in.rest().empty() && record.dims.size() <= kMaxRank) {
    ASSIGN_OR_RETURN(const uint64_t tag, TakeVarint(in));
    ASSIGN_OR_RETURN(const uint64_t value, TakeVarint(in));
    if (tag == kDescriptorDType) {
      ASSIGN_OR_RETURN(record.dtype, DTypeFromNumber(static_cast<int64_t>(value)));
      has_dtype = true;
    } else if (tag == kDescriptorDim) {
      record.dims.push_back(static_cast<int64_t>(value));
    } else {
      return InvalidArgument("the descriptor has the unknown tag ", tag);
    }
  }
  return has_dtype ? absl::OkStatus() : InvalidArgument("the descriptor has no dtype");
}

absl::Status TakeTensor(Cursor& in, TensorRecord& record) {
  RETURN_IF_ERROR(TakeVersion(in));
  ASSIGN_OR_RETURN(const uint32_t length, in.Number<uint32_t>("the descriptor's length"));
  ASSIGN_OR_RETURN(const Bytes descriptor, in.Take(length, "the descriptor"));
  RETURN_IF_ERROR(ParseDescriptor(Cursor(descriptor), record));
  ASSIGN_OR_RETURN(const uint64_t size, ByteSize(record.dtype, record.dims));
  ASSIGN_OR_RETURN(record.elements, in.Take(size, FormatShape(record.dtype, record.dims)));
  return absl::OkStatus();
}

absl::StatusOr<TensorRecord> TakeLoDTensor(Cursor& in) {
  RETURN_IF_ERROR(TakeVersion(in));
  ASSIGN_OR_RETURN(const uint64_t levels, in.Number<uint64_t>("the number of LoD levels"));
  if (levels > kMaxLoDLevels) return InvalidArgument(levels, " LoD levels are too many");
  TensorRecord record{.lod = LoD(levels)};
  for (std::vector<uint64_t>& offsets : record.lod) {
    ASSIGN_OR_RETURN(const uint64_t size, in.Number<uint64_t>("the size of a LoD level"));
    if (size == 0 || size % 8 != 0) return InvalidArgument("a LoD level has ", size, " bytes");
    ASSIGN_OR_RETURN(const Bytes level, in.Take(size, "a LoD level"));
    offsets.resize(size / 8);
    std::memcpy(offsets.data(), level.data(), size);
  }
  RETURN_IF_ERROR(TakeTensor(in, record));
  RETURN_IF_ERROR(CheckLoD(record.lod, record.dims));
  return record;
}

absl::StatusOr<TensorRecord> ParseSelectedRows(Cursor in) {
  RETURN_IF_ERROR(TakeVersion(in));
  TensorRecord record{.kind = VariableKind::kSelectedRows};
  ASSIGN_OR_RETURN(const int64_t count, in.Number<int64_t>("the number of rows"));
  ASSIGN_OR_RETURN(const uint64_t size, ByteSize(DType::kInt64, {count}));
  ASSIGN_OR_RETURN(record.rows, in.Take(size, "the row list"));
  ASSIGN_OR_RETURN(record.height, in.Number<int64_t>("the height"));
  RETURN_IF_ERROR(TakeTensor(in, record));
  if (!in.rest().empty()) return InvalidArgument(in.rest().size(), " bytes follow the values");
  // Paddle allocates a lookup table at its full height, and lists only the rows in use.
  if (record.dims.empty() || record.dims[0] < count) {
    return InvalidArgument(count, " rows are listed but the dims are ", FormatDims(record.dims));
  }
  // That height is only the table's capacity, and does not bound the ids.
  if (record.dims[0] == record.height && count < record.height) {
    for (Cursor ids(record.rows); !ids.rest().empty() && record.height != 0;) {
      ASSIGN_OR_RETURN(const int64_t id, ids.Number<int64_t>("a row"));
      if (id >= record.height) record.height = 0;
    }
  }
  record.dims[0] = count;
  record.elements = record.elements.first(count * RowWidth(record.dims) * SizeOf(record.dtype));
  return record;
}

void AppendTensor(Pieces& pieces, std::string head, const LoDTensor& tensor) {
  std::string descriptor;
  wire::AppendTagged(descriptor, kDescriptorDType, static_cast<uint64_t>(tensor.dtype()));
  for (const int64_t dim : tensor.dims()) wire::AppendTagged(descriptor, kDescriptorDim, dim);
  AppendRaw<uint32_t>(head, 0);
  AppendRaw<uint32_t>(head, descriptor.size());
  pieces.push_back(PieceOf(std::move(head) + descriptor));
  pieces.push_back(tensor.buffer());
}

void AppendLoDTensor(Pieces& pieces, const LoDTensor& tensor) {
  std::string head;
  AppendRaw<uint32_t>(head, 0);
  AppendRaw<uint64_t>(head, tensor.lod().size());
  for (const std::vector<uint64_t>& offsets : tensor.lod()) {
    AppendRaw<uint64_t>(head, offsets.size() * sizeof(uint64_t));
    head += TextOf(std::as_bytes(std::span(offsets)));
  }
  AppendTensor(pieces, std::move(head), tensor);
}

void AppendSelectedRows(Pieces& pieces, const SelectedRows& sparse) {
  std::string count;
  AppendRaw<uint32_t>(count, 0);
  AppendRaw<uint64_t>(count, sparse.rows().size());
  pieces.push_back(PieceOf(std::move(count)));
  pieces.push_back(sparse.rows_buffer());
  std::string height;
  AppendRaw<int64_t>(height, sparse.height());
  AppendTensor(pieces, std::move(height), sparse.value());
}

}  // namespace

// Nothing in a file says which kind it holds, so it is the kind that accounts for every byte.
absl::StatusOr<Records> ParsePaddle(Bytes bytes) {
  Records records;
  absl::Status dense;
  for (Cursor in(bytes); dense.ok() && !in.rest().empty();) {
    absl::StatusOr<TensorRecord> record = TakeLoDTensor(in);
    dense = Annotate(record.status(), "record ", records.size());
    if (record.ok()) records.push_back(*std::move(record));
  }
  // Some bytes parse as both kinds: as SelectedRows with the single row 8 and no height, and as a
  // tensor of one row whose LoD has no sequences.
  const bool both = records.size() == 1 && records[0].lod == LoD{{0}} && records[0].dims[0] == 1;
  if (dense.ok() && !both) return records;
  absl::StatusOr<TensorRecord> sparse = ParseSelectedRows(Cursor(bytes));
  if (sparse.ok()) return Records{*std::move(sparse)};
  if (!records.empty()) return dense;
  return InvalidArgument("it is neither Paddle's LoDTensor (", dense.message(),
                         ") nor its SelectedRows (", sparse.status().message(), ")");
}

absl::StatusOr<Pieces> EncodePaddle(const std::vector<NamedVariable>& variables) {
  if (variables.empty()) return InvalidArgument("a Paddle file needs at least one variable");
  Pieces pieces;
  for (const NamedVariable& variable : variables) {
    if (const auto* tensor = std::get_if<LoDTensor>(&variable.value)) {
      AppendLoDTensor(pieces, *tensor);
    } else if (variables.size() == 1) {
      AppendSelectedRows(pieces, std::get<SelectedRows>(variable.value));
    } else {
      return InvalidArgument(Quote(variable.name),
                             " is SelectedRows, which needs a file of its own");
    }
  }
  return pieces;
}

}  // namespace sluice::files
