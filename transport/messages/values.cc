#include "transport/messages/values.h"

#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

void DescribeTensor(const LoDTensor& tensor, v1::Value& value) {
  value.set_dtype(static_cast<int>(tensor.dtype()));
  value.mutable_dims()->Add(tensor.dims().begin(), tensor.dims().end());
  for (const std::vector<uint64_t>& level : tensor.lod()) {
    value.add_lod()->mutable_offsets()->Add(level.begin(), level.end());
  }
}

absl::Status AppendBlobs(const v1::Value& value, int index, const BlobAllocator& allocate,
                         std::vector<Buffer>& blobs) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(value));
  ASSIGN_OR_RETURN(blobs.emplace_back(),
                   allocate(index, bytes, value.kind() != v1::Value::NCCL_ID));
  if (value.kind() != v1::Value::SELECTED_ROWS) return absl::OkStatus();
  ASSIGN_OR_RETURN(const uint64_t row_bytes, ByteSize(DType::kInt64, {RowCount(DimsOf(value))}));
  ASSIGN_OR_RETURN(blobs.emplace_back(), allocate(index, row_bytes, false));
  return absl::OkStatus();
}

}  // namespace

void DescribeValue(const std::string& name, const Variable& variable, v1::Value& value) {
  value.set_name(name);
  value.set_kind(static_cast<v1::Value::Kind>(KindOf(variable)));
  if (const auto* tensor = std::get_if<LoDTensor>(&variable)) {
    DescribeTensor(*tensor, value);
  } else if (const auto* sparse = std::get_if<SelectedRows>(&variable)) {
    DescribeTensor(sparse->value(), value);
    value.set_height(sparse->height());
  }
}

std::vector<Buffer> EncodeValues(const std::vector<NamedVariable>& variables, Values& values) {
  std::vector<Buffer> blobs;
  blobs.reserve(variables.size());
  values.Reserve(static_cast<int>(variables.size()));
  for (const NamedVariable& variable : variables) {
    DescribeValue(variable.name, variable.value, *values.Add());
    if (const auto* tensor = std::get_if<LoDTensor>(&variable.value)) {
      blobs.push_back(tensor->buffer());
    } else if (const auto* sparse = std::get_if<SelectedRows>(&variable.value)) {
      blobs.push_back(sparse->value().buffer());
      blobs.push_back(sparse->rows_buffer());
    } else {
      auto id = std::make_shared<NcclId>(std::get<NcclId>(variable.value));
      blobs.emplace_back(id->bytes.data(), id->bytes.size(), Place::Host(), id);
    }
  }
  return blobs;
}

absl::StatusOr<uint64_t> ElementBytes(const v1::Value& value) {
  if (!v1::Value::Kind_IsValid(value.kind())) return InvalidArgument("unknown kind ", value.kind());
  if (value.kind() == v1::Value::NCCL_ID) return sizeof(NcclId::bytes);
  ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(value.dtype()));
  return ByteSize(dtype, DimsOf(value));
}

absl::StatusOr<std::vector<Buffer>> AllocateBlobs(const Values& values,
                                                  const BlobAllocator& allocate) {
  if (values.size() > kMaxValuesPerCall) {
    return ResourceExhausted("one call carries ", values.size(), " variables; the limit is ",
                             kMaxValuesPerCall);
  }
  std::vector<Buffer> blobs;
  blobs.reserve(values.size());
  for (int i = 0; i < values.size(); ++i) {
    const absl::Status status = AppendBlobs(values[i], i, allocate, blobs);
    if (!status.ok()) return Annotate(status, Quote(values[i].name()));
  }
  return blobs;
}

absl::StatusOr<Variable> DecodeValue(const v1::Value& value, Buffer elements, Buffer rows) {
  if (value.kind() == v1::Value::NCCL_ID) {
    NcclId id;
    std::memcpy(id.bytes.data(), elements.data(), id.bytes.size());
    return id;
  }
  ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::Wrap(static_cast<DType>(value.dtype()),
                                                     DimsOf(value), std::move(elements)));
  if (value.lod_size() > 0) {
    LoD lod;
    for (const auto& level : value.lod()) {
      lod.emplace_back(level.offsets().begin(), level.offsets().end());
    }
    RETURN_IF_ERROR(tensor.SetLoD(std::move(lod)));
  }
  if (value.kind() == v1::Value::LOD_TENSOR) return tensor;
  return SelectedRows::Wrap(std::move(rows), value.height(), std::move(tensor));
}

absl::StatusOr<std::vector<NamedVariable>> DecodeValues(const Values& values,
                                                        std::vector<Buffer> blobs) {
  std::vector<NamedVariable> variables;
  variables.reserve(values.size());
  auto blob = blobs.begin();
  for (const v1::Value& value : values) {
    Buffer elements = std::move(*blob++);
    Buffer rows = value.kind() == v1::Value::SELECTED_ROWS ? std::move(*blob++) : Buffer();
    absl::StatusOr<Variable> variable = DecodeValue(value, std::move(elements), std::move(rows));
    if (!variable.ok()) return Annotate(variable.status(), Quote(value.name()));
    variables.push_back({value.name(), *std::move(variable)});
  }
  return variables;
}

}  // namespace sluice
