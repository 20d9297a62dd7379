#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/formats.h"

namespace sluice::files {
namespace {

using Json = nlohmann::json;

// The format's own limit.
constexpr uint64_t kMaxSafetensorsHeader = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

using SafetensorsCode = std::pair<std::string_view, DType>;
constexpr std::array<SafetensorsCode, 16> kSafetensorsCodes = {{{"BOOL", DType::kBool},
                                                                {"I8", DType::kInt8},
                                                                {"U8", DType::kUInt8},
                                                                {"U16", DType::kUInt16},
                                                                {"U32", DType::kUInt32},
                                                                {"U64", DType::kUInt64},
                                                                {"I16", DType::kInt16},
                                                                {"I32", DType::kInt32},
                                                                {"I64", DType::kInt64},
                                                                {"F8_E4M3", DType::kFloat8E4M3},
                                                                {"F8_E5M2", DType::kFloat8E5M2},
                                                                {"C64", DType::kComplex64},
                                                                {"F16", DType::kFloat16},
                                                                {"BF16", DType::kBFloat16},
                                                                {"F32", DType::kFloat32},
                                                                {"F64", DType::kFloat64}}};

bool IsMetadata(const Json& json) {
  return json.is_object() &&
         std::all_of(json.begin(), json.end(), [](const Json& value) { return value.is_string(); });
}

absl::StatusOr<DType> DTypeOfEntry(const Json& entry) {
  const auto found = entry.find("dtype");
  if (found == entry.end() || !found->is_string()) return InvalidArgument("it has no dtype");
  const auto& code = found->get_ref<const std::string&>();
  for (const SafetensorsCode& known : kSafetensorsCodes) {
    if (known.first == code) return known.second;
  }
  return InvalidArgument("dtype ", Quote(code), " is not supported");
}

absl::StatusOr<std::string_view> CodeOf(const StreamedTensor& tensor) {
  const auto* known = std::ranges::find(kSafetensorsCodes, tensor.dtype, &SafetensorsCode::second);
  if (known != kSafetensorsCodes.end()) return known->first;
  return InvalidArgument(Quote(tensor.name), " is ", NameOf(tensor.dtype),
                         ", which safetensors lacks; write it to a .npy file");
}

absl::StatusOr<Json> MetadataIn(const StreamedTensor& tensor) {
  std::string text;
  RETURN_IF_ERROR(tensor.produce([&](Bytes bytes) {
    text += TextOf(bytes);
    return absl::OkStatus();
  }));
  Json metadata = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (IsMetadata(metadata)) return metadata;
  return InvalidArgument(Quote(tensor.name), " is not a JSON object of strings");
}

absl::StatusOr<std::vector<int64_t>> SizesOfEntry(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return InvalidArgument("it has no list ", key);
  std::vector<int64_t> sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > INT64_MAX) {
      return InvalidArgument(key, " holds something that is not a size");
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<TensorRecord> ParseEntry(const std::string& name, const Json& entry, Bytes data) {
  TensorRecord record{.name = name};
  ASSIGN_OR_RETURN(record.dims, SizesOfEntry(entry, "shape"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> range, SizesOfEntry(entry, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1])
    return InvalidArgument("data_offsets is ", FormatDims(range));
  const uint64_t size = range[1] - range[0];
  if (const absl::StatusOr<DType> dtype = DTypeOfEntry(entry); dtype.ok()) {
    record.dtype = *dtype;
    ASSIGN_OR_RETURN(const uint64_t needed, ByteSize(record.dtype, record.dims));
    if (size != needed) {
      return InvalidArgument(FormatShape(record.dtype, record.dims), " needs ", needed,
                             " bytes but data_offsets is ", FormatDims(range));
    }
  } else {
    record.fault = Annotate(dtype.status(), "tensor ", Quote(name));
  }
  ASSIGN_OR_RETURN(const Bytes through_end, Cursor(data).Take(range[1], "the data"));
  record.elements = through_end.last(size);
  return record;
}

// The format wants every byte of the data in exactly one tensor.
absl::Status CheckCoverage(const Records& records, Bytes data) {
  std::vector<const TensorRecord*> in_order;
  for (const TensorRecord& record : records) {
    if (!record.elements.empty()) in_order.push_back(&record);
  }
  std::sort(in_order.begin(), in_order.end(), [](const TensorRecord* a, const TensorRecord* b) {
    return a->elements.data() < b->elements.data();
  });
  for (const TensorRecord* record : in_order) {
    if (record->elements.data() != data.data()) {
      return InvalidArgument("tensor ", Quote(record->name), " overlaps another or follows a gap");
    }
    data = data.subspan(record->elements.size());
  }
  if (!data.empty()) return InvalidArgument(data.size(), " bytes follow the last tensor");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Records> ParseSafetensors(Bytes bytes, std::string& metadata) {
  Cursor in(bytes);
  ASSIGN_OR_RETURN(const uint64_t length, in.Number<uint64_t>("the header's length"));
  if (length > kMaxSafetensorsHeader) {
    return InvalidArgument("a safetensors header of ", FormatBytes(length), " is too large");
  }
  ASSIGN_OR_RETURN(const Bytes text, in.Take(length, "the header"));
  const Json header = Json::parse(TextOf(text), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return InvalidArgument("the safetensors header is not a JSON object");
  Records records;
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) {
      if (IsMetadata(item.value()) && !item.value().empty()) metadata = item.value().dump();
      continue;
    }
    absl::StatusOr<TensorRecord> record = ParseEntry(item.key(), item.value(), in.rest());
    if (!record.ok()) return Annotate(record.status(), "tensor ", Quote(item.key()));
    records.push_back(*std::move(record));
  }
  RETURN_IF_ERROR(CheckCoverage(records, in.rest()));
  return records;
}

absl::StatusOr<SafetensorsLayout> LayOutSafetensors(const std::vector<StreamedTensor>& tensors) {
  SafetensorsLayout layout;
  Json header = Json::object();
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].name == kMetadataVariable) {
      ASSIGN_OR_RETURN(header[std::string(kMetadataKey)], MetadataIn(tensors[index]));
    } else {
      layout.order.push_back(index);
    }
  }
  // With the widest elements first, every tensor is aligned and no padding is needed.
  std::stable_sort(layout.order.begin(), layout.order.end(), [&](size_t a, size_t b) {
    return SizeOf(tensors[a].dtype) > SizeOf(tensors[b].dtype);
  });
  uint64_t offset = 0;
  for (const size_t index : layout.order) {
    const StreamedTensor& tensor = tensors[index];
    if (!IsUtf8(tensor.name) || tensor.name == kMetadataKey || header.contains(tensor.name)) {
      return InvalidArgument("the name ", Quote(tensor.name),
                             " is repeated, reserved or not UTF-8");
    }
    ASSIGN_OR_RETURN(const uint64_t size, ByteSize(tensor.dtype, tensor.dims));
    Json& entry = header[tensor.name];
    ASSIGN_OR_RETURN(entry["dtype"], CodeOf(tensor));
    entry["shape"] = tensor.dims;
    entry["data_offsets"] = std::array{offset, offset + size};
    offset += size;
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  if (text.size() > kMaxSafetensorsHeader) {
    return InvalidArgument(tensors.size(), " tensors are too many for one safetensors header");
  }
  AppendRaw<uint64_t>(layout.header, text.size());
  layout.header += text;
  return layout;
}

absl::StatusOr<Pieces> EncodeSafetensors(const std::vector<NamedVariable>& variables) {
  std::vector<StreamedTensor> tensors;
  Pieces elements;
  for (const NamedVariable& variable : variables) {
    ASSIGN_OR_RETURN(const LoDTensor tensor, PlainTensor(variable, FileFormat::kSafetensors));
    tensors.push_back(StreamedTensor::Of(variable.name, tensor));
    elements.push_back(tensor.buffer());
  }
  ASSIGN_OR_RETURN(SafetensorsLayout layout, LayOutSafetensors(tensors));
  Pieces pieces = {PieceOf(std::move(layout.header))};
  for (const size_t index : layout.order) pieces.push_back(elements[index]);
  return pieces;
}

}  // namespace sluice::files
