#include <vector>

#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/text.h"
#include "serde/slices.h"
#include "serde/wire.h"
#include "sluice/serde.h"

// Fluid decodes the payload as soon as it sees it, so every other field goes first. It keeps old
// contents when the payload or the rows are absent, so those two are written even when empty.
namespace sluice {
namespace {

void AppendNumber(std::string& out, uint32_t tag, uint64_t value) {
  if (value != 0) wire::AppendTagged(out, tag, value);
}

void AppendBytes(std::string& out, uint32_t tag, std::string_view bytes) {
  if (bytes.empty()) return;
  wire::AppendTagged(out, tag, bytes.size());
  out += bytes;
}

template <typename T>
std::string PackedField(uint32_t tag, const std::vector<T>& values) {
  std::string packed;
  for (const T value : values) wire::AppendVarint(packed, value);
  std::string field;
  AppendBytes(field, tag, packed);
  return field;
}

// Encodes the message's fields 1 to 7 and 10 to 13. `description` already holds fields 2 to 7.
absl::StatusOr<std::string> HeaderBytes(const MessageHeader& header, std::string_view description) {
  for (const std::string* name : {&header.name, &header.output_name, &header.table_name}) {
    if (name->size() > wire::kMaxNameBytes || !IsUtf8(*name)) {
      return InvalidArgument("the name ", Quote(*name), " must be UTF-8 text of at most ",
                             FormatBytes(wire::kMaxNameBytes));
    }
  }
  std::string out;
  AppendBytes(out, wire::kName, header.name);
  out += description;
  AppendBytes(out, wire::kOutputName, header.output_name);
  AppendNumber(out, wire::kProfile, header.profile);
  AppendNumber(out, wire::kTrainerId, header.trainer_id);
  AppendBytes(out, wire::kTableName, header.table_name);
  return out;
}

absl::StatusOr<std::string> DescribeTensor(const LoDTensor& tensor, const SelectedRows* sparse) {
  std::string out;
  AppendNumber(out, wire::kKind, sparse != nullptr ? 1 : 0);
  AppendNumber(out, wire::kDType, static_cast<uint64_t>(tensor.dtype()));
  out += PackedField(wire::kDims, tensor.dims());
  AppendNumber(out, wire::kLoDLevels, tensor.lod().size());
  size_t offsets = 0;
  for (const std::vector<uint64_t>& level : tensor.lod()) {
    offsets += level.size();
    if (offsets > wire::kMaxLoDOffsets) {
      return InvalidArgument("a message holds at most ", wire::kMaxLoDOffsets, " LoD offsets");
    }
    AppendBytes(out, wire::kLoD, PackedField(wire::kOffsets, level));
  }
  if (sparse != nullptr) AppendNumber(out, wire::kHeight, sparse->height());
  return out;
}

absl::StatusOr<grpc::ByteBuffer> EncodeNcclId(const MessageHeader& header, const NcclId& id) {
  std::string description;
  AppendNumber(description, wire::kKind, static_cast<uint64_t>(VariableKind::kNcclId));
  ASSIGN_OR_RETURN(std::string out, HeaderBytes(header, description));
  AppendBytes(out, wire::kPayload,
              {reinterpret_cast<const char*>(id.bytes.data()), id.bytes.size()});
  const grpc::Slice slice(out);
  return grpc::ByteBuffer(&slice, 1);
}

absl::StatusOr<grpc::ByteBuffer> EncodeTensor(const MessageHeader& header, const LoDTensor& tensor,
                                              const SelectedRows* sparse, Stream stream) {
  ASSIGN_OR_RETURN(const std::string description, DescribeTensor(tensor, sparse));
  ASSIGN_OR_RETURN(std::string head, HeaderBytes(header, description));
  wire::AppendTagged(head, wire::kPayload, tensor.buffer().size());
  size_t total = head.size() + tensor.buffer().size();
  std::string rows_head;
  if (sparse != nullptr) {
    wire::AppendTagged(rows_head, wire::kRows, sparse->rows_buffer().size());
    total += rows_head.size() + sparse->rows_buffer().size();
  }
  if (total > wire::kMaxMessageBytes) {
    return ResourceExhausted(Quote(header.name), " takes ", FormatBytes(total),
                             ", and one message must stay under 2 GiB; use Sluice's own client, "
                             "which has no such limit");
  }
  if (tensor.place().is_cuda()) RETURN_IF_ERROR(gpu::Synchronize(tensor.place().device, stream));
  ASSIGN_OR_RETURN(Buffer payload, StageOnHost(tensor.buffer()));
  std::vector<grpc::Slice> slices = {grpc::Slice(head), SliceOf(std::move(payload))};
  if (sparse != nullptr) {
    slices.emplace_back(rows_head);
    slices.push_back(SliceOf(sparse->rows_buffer()));
  }
  return grpc::ByteBuffer(slices.data(), slices.size());
}

}  // namespace

absl::StatusOr<grpc::ByteBuffer> Encode(const MessageHeader& header, const Variable& value,
                                        Stream stream) {
  if (const auto* id = std::get_if<NcclId>(&value)) return EncodeNcclId(header, *id);
  if (const auto* sparse = std::get_if<SelectedRows>(&value)) {
    return EncodeTensor(header, sparse->value(), sparse, stream);
  }
  return EncodeTensor(header, std::get<LoDTensor>(value), nullptr, stream);
}

absl::StatusOr<grpc::ByteBuffer> Encode(const MessageHeader& header) {
  ASSIGN_OR_RETURN(const std::string out, HeaderBytes(header, ""));
  const grpc::Slice slice(out);
  return grpc::ByteBuffer(&slice, 1);
}

}  // namespace sluice
