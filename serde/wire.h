#pragma once

#include <cstdint>
#include <string>

// Protobuf's encoding, as far as variable messages and Paddle's files need it.
namespace sluice::wire {

enum class Type { kVarint, kFixed64, kBytes, kStartGroup, kEndGroup, kFixed32 };

constexpr uint32_t Tag(uint32_t field, Type type) {
  return field << 3 | static_cast<uint32_t>(type);
}

// The tags of sendrecv.VariableMessage.
inline constexpr uint32_t kName = Tag(1, Type::kBytes);
inline constexpr uint32_t kKind = Tag(2, Type::kVarint);
inline constexpr uint32_t kDType = Tag(3, Type::kVarint);
inline constexpr uint32_t kDims = Tag(4, Type::kBytes);
inline constexpr uint32_t kOneDim = Tag(4, Type::kVarint);
inline constexpr uint32_t kLoDLevels = Tag(5, Type::kVarint);
inline constexpr uint32_t kLoD = Tag(6, Type::kBytes);
inline constexpr uint32_t kHeight = Tag(7, Type::kVarint);
inline constexpr uint32_t kPayload = Tag(8, Type::kBytes);
inline constexpr uint32_t kRows = Tag(9, Type::kBytes);
inline constexpr uint32_t kOutputName = Tag(10, Type::kBytes);
inline constexpr uint32_t kProfile = Tag(11, Type::kVarint);
inline constexpr uint32_t kTrainerId = Tag(12, Type::kVarint);
inline constexpr uint32_t kTableName = Tag(13, Type::kBytes);
// The tags of its LodData.
inline constexpr uint32_t kOffsets = Tag(1, Type::kBytes);
inline constexpr uint32_t kOneOffset = Tag(1, Type::kVarint);

inline constexpr size_t kMaxMessageBytes = INT32_MAX;
inline constexpr size_t kMaxNameBytes = 65536;
// The limit counts the offsets of all levels. It exists because an offset of one byte on the wire
// takes eight in memory.
inline constexpr size_t kMaxLoDOffsets = size_t{1} << 25;

inline void AppendVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

// Appends a whole varint field, or the start of a bytes field whose length is `value`.
inline void AppendTagged(std::string& out, uint32_t tag, uint64_t value) {
  AppendVarint(out, tag);
  AppendVarint(out, value);
}

}  // namespace sluice::wire
