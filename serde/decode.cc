#include <functional>

#include "core/gpu/gpu.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/message.h"
#include "sluice/serde.h"

namespace sluice {
namespace {

// These allocate the memory for a payload that has been checked, and for a list of rows.
struct Allocators {
  std::function<absl::StatusOr<Buffer>(size_t)> payload;
  std::function<absl::StatusOr<Buffer>(size_t)> rows = [](size_t size) {
    return Buffer::Allocate(size);
  };
};

absl::Status CheckTensorFields(const MessageFields& fields, DType dtype) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, fields.dims));
  if (bytes != fields.payload.remaining()) {
    return InvalidArgument(FormatShape(dtype, fields.dims), " needs ", bytes,
                           " bytes but the payload has ", fields.payload.remaining());
  }
  if (fields.lod_levels != static_cast<int64_t>(fields.lod.size())) {
    return InvalidArgument("lod_level is ", fields.lod_levels, " but the message has ",
                           fields.lod.size(), " LoD levels");
  }
  return CheckLoD(fields.lod, fields.dims);
}

absl::StatusOr<LoDTensor> ReadTensor(const MessageFields& fields, const Allocators& allocate) {
  ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(fields.dtype));
  RETURN_IF_ERROR(CheckTensorFields(fields, dtype));
  ASSIGN_OR_RETURN(Buffer buffer, allocate.payload(fields.payload.remaining()));
  RETURN_IF_ERROR(SliceReader(fields.payload).ReadInto(buffer));
  ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::Wrap(dtype, fields.dims, std::move(buffer)));
  RETURN_IF_ERROR(tensor.SetLoD(fields.lod));
  return tensor;
}

absl::StatusOr<Variable> ReadSelectedRows(const MessageFields& fields, const Allocators& allocate) {
  ASSIGN_OR_RETURN(LoDTensor value, ReadTensor(fields, allocate));
  ASSIGN_OR_RETURN(Buffer rows, allocate.rows(fields.rows.remaining()));
  RETURN_IF_ERROR(SliceReader(fields.rows).ReadInto(rows));
  return SelectedRows::Wrap(std::move(rows), fields.height, std::move(value));
}

absl::StatusOr<Variable> ReadNcclId(const MessageFields& fields) {
  NcclId id;
  if (fields.payload.remaining() != id.bytes.size()) {
    return InvalidArgument("an NCCL id has ", id.bytes.size(), " bytes but the payload has ",
                           fields.payload.remaining());
  }
  SliceReader(fields.payload).Read(id.bytes.data(), id.bytes.size());
  return id;
}

absl::StatusOr<Variable> ReadAnyKind(const MessageFields& fields, const Allocators& allocate) {
  if (!fields.has_variable()) return InvalidArgument("the message holds no variable");
  const auto kind = static_cast<VariableKind>(fields.kind);
  if (kind != VariableKind::kSelectedRows && fields.rows.remaining() > 0) {
    return InvalidArgument("the message has rows, but its type is not SELECTED_ROWS");
  }
  switch (kind) {
    case VariableKind::kLoDTensor:
      return ReadTensor(fields, allocate);
    case VariableKind::kSelectedRows:
      return ReadSelectedRows(fields, allocate);
    case VariableKind::kNcclId:
      return ReadNcclId(fields);
  }
  return InvalidArgument("variable type ", fields.kind, " is unknown");
}

absl::StatusOr<Variable> ReadWith(const MessageFields& fields, const Allocators& allocate) {
  absl::StatusOr<Variable> value = ReadAnyKind(fields, allocate);
  if (!value.ok()) return Annotate(value.status(), Quote(fields.header.name));
  return value;
}

absl::StatusOr<Variable> ReadToPlace(const MessageFields& fields, Place place) {
  return ReadWith(fields, {.payload = [&](size_t size) { return Buffer::Allocate(size, place); }});
}

}  // namespace

absl::StatusOr<Variable> ReadVariable(const MessageFields& fields, const MemoryBudget& budget) {
  const auto allocate = [&](size_t size) { return budget.Allocate(size); };
  return ReadWith(fields, {allocate, allocate});
}

absl::StatusOr<DecodedMessage> Decode(const grpc::ByteBuffer& message, Place place) {
  ASSIGN_OR_RETURN(const MessageFields fields, ParseMessage(message));
  DecodedMessage decoded{.header = fields.header};
  if (fields.has_variable()) {
    ASSIGN_OR_RETURN(decoded.value, ReadToPlace(fields, place));
  }
  return decoded;
}

absl::StatusOr<MessageHeader> DecodeInto(const grpc::ByteBuffer& message, const Scope& scope,
                                         Place place) {
  ASSIGN_OR_RETURN(const MessageFields fields, ParseMessage(message));
  RETURN_IF_ERROR(CheckPath(fields.header.name));
  ASSIGN_OR_RETURN(Variable value, ReadToPlace(fields, place));
  scope.Set(fields.header.name, std::move(value));
  return fields.header;
}

absl::StatusOr<MessageHeader> DecodeInto(const grpc::ByteBuffer& message, LoDTensor& tensor,
                                         Stream stream) {
  ASSIGN_OR_RETURN(const MessageFields fields, ParseMessage(message));
  const auto lend = [&](size_t) -> absl::StatusOr<Buffer> {
    const auto dtype = static_cast<DType>(fields.dtype);
    if (fields.kind != 0 || dtype != tensor.dtype() || fields.dims != tensor.dims()) {
      return InvalidArgument(NameOf(static_cast<VariableKind>(fields.kind)), " ",
                             FormatShape(dtype, fields.dims), " does not fit a tensor of ",
                             FormatShape(tensor.dtype(), tensor.dims()));
    }
    if (tensor.place().is_cuda()) RETURN_IF_ERROR(gpu::Synchronize(tensor.place().device, stream));
    return tensor.buffer();
  };
  ASSIGN_OR_RETURN(Variable value, ReadWith(fields, {.payload = lend}));
  auto* dense = std::get_if<LoDTensor>(&value);
  if (dense == nullptr) return InvalidArgument(Quote(fields.header.name), " is not a tensor");
  tensor = std::move(*dense);
  return fields.header;
}

}  // namespace sluice
