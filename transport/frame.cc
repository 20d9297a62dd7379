#include "transport/frame.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

enum WireType { kWireVarint = 0, kWireFixed64 = 1, kWireBytes = 2, kWireFixed32 = 5 };

constexpr uint64_t kDataTag = v1::Frame::kDataFieldNumber << 3 | kWireBytes;

// Reads a field up to its contents, and gives their size.
bool ReadFieldStart(SliceReader& reader, uint64_t& tag, uint64_t& size) {
  if (!reader.ReadVarint(tag)) return false;
  uint64_t number = 0;
  switch (tag & 7) {
    case kWireVarint:
      size = 0;
      return reader.ReadVarint(number);
    case kWireBytes:
      return reader.ReadVarint(size);
    case kWireFixed64:
    case kWireFixed32:
      size = (tag & 7) == kWireFixed64 ? 8 : 4;
      return true;
    default:
      return false;
  }
}

// The frame up to the contents of its `data` field, and with `copy`, those too.
grpc::Slice FrameStart(const v1::Frame& frame, const std::vector<Buffer>& data, bool copy) {
  using Coder = google::protobuf::io::CodedOutputStream;
  uint64_t data_bytes = 0;
  for (const Buffer& piece : data) data_bytes += piece.size();
  const size_t data_start = data_bytes > 0 ? 1 + Coder::VarintSize64(data_bytes) : 0;

  grpc::Slice slice(frame.ByteSizeLong() + data_start + (copy ? data_bytes : 0));
  uint8_t* next = frame.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  if (data_bytes == 0) return slice;
  *next = kDataTag;
  next = Coder::WriteVarint64ToArray(data_bytes, next + 1);
  for (size_t i = 0; copy && i < data.size(); ++i) {
    next = std::copy_n(reinterpret_cast<const uint8_t*>(data[i].data()), data[i].size(), next);
  }
  return slice;
}

// Returns an upper estimate of the memory that a message of `type` takes once parsed, and moves
// `reader` past its `message_bytes`. Its single numbers and messages go to `outline`, unless that
// is null.
uint64_t OutlineMessage(SliceReader& reader, size_t message_bytes,
                        const google::protobuf::Descriptor& type,
                        google::protobuf::Message* outline) {
  using Field = google::protobuf::FieldDescriptor;
  constexpr uint64_t kBytesOfMessage = 128;
  constexpr uint64_t kBytesOfString = 64;
  constexpr uint64_t kBytesOfListedNumber = 16;
  constexpr uint64_t kMostForgetBytes = 512 * kKiB;
  const bool is_frame = outline != nullptr && &type == v1::Frame::descriptor();
  const size_t end = reader.remaining() - message_bytes;
  uint64_t bytes = kBytesOfMessage;
  uint64_t forget_bytes = 0;
  while (reader.remaining() > end) {
    const size_t start = reader.remaining();
    SliceReader field_start = outline != nullptr ? reader : SliceReader();
    uint64_t tag = 0;
    uint64_t size = 0;
    if (!ReadFieldStart(reader, tag, size) || reader.remaining() < end ||
        size > reader.remaining() - end) {
      reader.Skip(reader.remaining() - std::min(end, reader.remaining()));
      return bytes + kMostGrowth * (start - end);
    }
    const Field* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    const bool single = outline != nullptr && field != nullptr && !field->is_repeated();
    if ((tag & 7) == kWireBytes && field != nullptr && field->type() == Field::TYPE_MESSAGE) {
      bytes += OutlineMessage(
          reader, size, *field->message_type(),
          single ? outline->GetReflection()->MutableMessage(outline, field) : nullptr);
      continue;
    }
    reader.Skip(size);
    bool kept = false;
    if ((tag & 7) != kWireBytes) {
      kept = single && field->cpp_type() != Field::CPPTYPE_MESSAGE &&
             field->cpp_type() != Field::CPPTYPE_STRING;
      bytes += kBytesOfListedNumber;
    } else if (field != nullptr && field->is_packable()) {
      kept = is_frame && (forget_bytes += size) <= kMostForgetBytes;
      bytes += kBytesOfString + size * sizeof(uint64_t);
    } else if (!is_frame || tag != kDataTag) {
      bytes += kBytesOfString + size;
    }
    if (!kept) continue;
    std::string wire(start - reader.remaining(), '\0');
    field_start.Read(wire.data(), wire.size());
    outline->MergeFromString(wire);
    outline->GetReflection()->MutableUnknownFields(outline)->Clear();
  }
  return bytes;
}

}  // namespace

grpc::ByteBuffer EncodeFrame(const v1::Frame& frame, const std::vector<Buffer>& data) {
  std::vector<grpc::Slice> slices;
  slices.reserve(1 + data.size());
  slices.push_back(FrameStart(frame, data, /*copy=*/false));
  for (const Buffer& piece : data) slices.push_back(SliceOf(piece));
  return {slices.data(), slices.size()};
}

grpc::ByteBuffer EncodeFrameWithCopy(const v1::Frame& frame, const std::vector<Buffer>& data) {
  const grpc::Slice whole = FrameStart(frame, data, /*copy=*/true);
  return {&whole, 1};
}

absl::StatusOr<ParsedFrame> ParseFrame(const grpc::ByteBuffer& bytes, size_t max_head_bytes) {
  SliceReader reader(bytes);
  ParsedFrame parsed;
  // `run` trails behind at the start of the fields that are not yet copied into `head`.
  std::string head;
  SliceReader run = reader;
  auto copy_run = [&](size_t until_remaining) {
    const size_t size = run.remaining() - until_remaining;
    if (head.size() + size > max_head_bytes) return false;
    head.resize(head.size() + size);
    return run.Read(head.data() + head.size() - size, size);
  };
  bool fits = true;
  while (fits && reader.remaining() > 0) {
    const size_t field_start = reader.remaining();
    uint64_t tag = 0;
    uint64_t size = 0;
    if (!ReadFieldStart(reader, tag, size) || size > reader.remaining()) {
      return InvalidArgument("a frame is cut short or malformed");
    }
    if (tag == kDataTag) {
      fits = copy_run(field_start);
      reader.Split(size, parsed.data);
      run = reader;
    } else {
      reader.Skip(size);
    }
  }
  if (!fits || !copy_run(0)) {
    return ResourceExhausted("a frame's head is over ", FormatBytes(max_head_bytes));
  }
  if (!parsed.frame.ParseFromString(head)) return InvalidArgument("a frame is malformed");
  parsed.head_bytes = head.size();
  return parsed;
}

FrameOutline OutlineFrame(const grpc::ByteBuffer& bytes) {
  FrameOutline outline;
  SliceReader reader(bytes);
  outline.parsed_bytes =
      OutlineMessage(reader, reader.remaining(), *v1::Frame::descriptor(), &outline.frame);
  return outline;
}

}  // namespace sluice
