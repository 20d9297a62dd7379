#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/message.h"
#include "serde/wire.h"

namespace sluice {
namespace {

// Stock protobuf's limit on nesting.
constexpr int kMaxGroupDepth = 100;

struct WireField {
  wire::Type type() const { return static_cast<wire::Type>(tag & 7); }
  uint32_t id() const { return tag >> 3; }

  uint32_t tag = 0;
  uint64_t number = 0;  // For kVarint.
  SliceReader bytes;    // For kBytes.
};

absl::Status ReadField(SliceReader& in, WireField& field, int depth = 0);

// Skips a protobuf group. No known field is a group, so its contents do not matter.
absl::Status SkipGroup(SliceReader& in, uint32_t id, int depth) {
  if (depth > kMaxGroupDepth) return InvalidArgument("groups are nested too deeply");
  WireField inner;
  do {
    RETURN_IF_ERROR(ReadField(in, inner, depth));
  } while (inner.type() != wire::Type::kEndGroup);
  if (inner.id() != id) return InvalidArgument("group ", id, " ends as group ", inner.id());
  return absl::OkStatus();
}

absl::Status ReadField(SliceReader& in, WireField& field, int depth) {
  uint64_t tag = 0;
  if (!in.ReadVarint(tag)) return InvalidArgument("the message is cut short inside a tag");
  if (tag > UINT32_MAX || tag < 8) return InvalidArgument(tag, " is not a protobuf tag");
  field.tag = tag;
  bool whole = false;
  switch (field.type()) {
    case wire::Type::kVarint:
      whole = in.ReadVarint(field.number);
      break;
    case wire::Type::kBytes:
      whole = in.ReadVarint(field.number) && in.Split(field.number, field.bytes);
      break;
    case wire::Type::kFixed64:
      whole = in.Skip(8);
      break;
    case wire::Type::kFixed32:
      whole = in.Skip(4);
      break;
    case wire::Type::kStartGroup:
      return SkipGroup(in, field.id(), depth + 1);
    case wire::Type::kEndGroup:
      if (depth > 0) return absl::OkStatus();
      [[fallthrough]];
    default:
      return InvalidArgument("field ", field.id(), " has the invalid wire type ", tag & 7);
  }
  if (!whole) return InvalidArgument("the message is cut short inside field ", field.id());
  return absl::OkStatus();
}

absl::Status ReadName(WireField& field, std::string& name) {
  if (field.bytes.remaining() > wire::kMaxNameBytes) {
    return InvalidArgument("the name in field ", field.id(), " is longer than ",
                           FormatBytes(wire::kMaxNameBytes));
  }
  std::string text(field.bytes.remaining(), '\0');
  field.bytes.Read(text.data(), text.size());
  if (!IsUtf8(text)) return InvalidArgument("the name ", Quote(text), " is not UTF-8");
  name = std::move(text);
  return absl::OkStatus();
}

// Appends the one number of an unpacked field, or all those of a packed one.
template <typename T>
absl::Status ReadRepeated(WireField& field, const char* what, size_t limit,
                          std::vector<T>& values) {
  const bool packed = field.type() == wire::Type::kBytes;
  for (bool more = !packed || field.bytes.remaining() > 0; more;) {
    if (packed && !field.bytes.ReadVarint(field.number)) {
      return InvalidArgument("the list of ", what, " is cut short");
    }
    if (values.size() == limit) {
      return InvalidArgument("there are too many ", what, "; the limit is ", limit);
    }
    values.push_back(static_cast<T>(field.number));
    more = packed && field.bytes.remaining() > 0;
  }
  return absl::OkStatus();
}

absl::Status ReadLoDLevel(SliceReader& in, LoD& lod) {
  if (lod.size() == kMaxLoDLevels) {
    return InvalidArgument("there are more than ", kMaxLoDLevels, " LoD levels");
  }
  size_t room = wire::kMaxLoDOffsets;
  for (const std::vector<uint64_t>& level : lod) room -= level.size();
  std::vector<uint64_t>& offsets = lod.emplace_back();
  for (WireField field; in.remaining() > 0;) {
    RETURN_IF_ERROR(ReadField(in, field));
    if (field.tag == wire::kOffsets || field.tag == wire::kOneOffset) {
      RETURN_IF_ERROR(ReadRepeated(field, "LoD offsets", room, offsets));
    }
  }
  return absl::OkStatus();
}

// A known field with another wire type counts as unknown, as in stock protobuf.
absl::Status StoreField(WireField& field, MessageFields& fields) {
  switch (field.tag) {
    case wire::kName:
      return ReadName(field, fields.header.name);
    case wire::kOutputName:
      return ReadName(field, fields.header.output_name);
    case wire::kTableName:
      return ReadName(field, fields.header.table_name);
    case wire::kDims:
    case wire::kOneDim:
      return ReadRepeated(field, "dims", kMaxRank, fields.dims);
    case wire::kLoD:
      return ReadLoDLevel(field.bytes, fields.lod);
    case wire::kKind:
      fields.kind = static_cast<int32_t>(field.number);
      break;
    case wire::kDType:
      fields.dtype = static_cast<int32_t>(field.number);
      break;
    case wire::kLoDLevels:
      fields.lod_levels = static_cast<int64_t>(field.number);
      break;
    case wire::kHeight:
      fields.height = static_cast<int64_t>(field.number);
      break;
    case wire::kProfile:
      fields.header.profile = static_cast<int64_t>(field.number);
      break;
    case wire::kTrainerId:
      fields.header.trainer_id = static_cast<int64_t>(field.number);
      break;
    case wire::kPayload:
      fields.payload = field.bytes;
      break;
    case wire::kRows:
      fields.rows = field.bytes;
      break;
    default:
      break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MessageFields> ParseMessage(const grpc::ByteBuffer& message) {
  SliceReader in(message);
  MessageFields fields;
  for (WireField field; in.remaining() > 0;) {
    absl::Status status = ReadField(in, field);
    if (status.ok()) status = StoreField(field, fields);
    if (status.ok()) continue;
    return fields.header.name.empty() ? status : Annotate(status, Quote(fields.header.name));
  }
  return fields;
}

}  // namespace sluice
