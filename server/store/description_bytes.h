#pragma once

#include <cstdint>
#include <string>

#include "core/tensor/shape.h"
#include "server/command.h"

// What it takes to keep a variable besides its elements: its name, dims and LoD, with the nodes of
// the maps and the headers of the heap around them, and the copy of all that in a snapshot.
namespace sluice {

inline uint64_t DescriptionBytes(const std::string& name, uint64_t numbers = 0) {
  constexpr uint64_t kBytesOfEntry = 1024;
  return kBytesOfEntry + 4 * (name.size() + numbers * sizeof(uint64_t));
}

// Its dims and the offsets of its LoD.
inline uint64_t NumbersInShape(const Variable& variable) {
  const LoDTensor* tensor = ElementsOf(variable);
  if (tensor == nullptr) return 0;
  uint64_t numbers = tensor->dims().size();
  for (const auto& level : tensor->lod()) numbers += level.size();
  return numbers;
}

inline uint64_t DescriptionBytes(const std::string& name, const Variable& variable) {
  return DescriptionBytes(name, NumbersInShape(variable));
}

inline uint64_t DescriptionBytes(const v1::Placement& placement) {
  uint64_t numbers = placement.shape().dims_size();
  for (const auto& level : placement.shape().lod()) numbers += level.offsets_size() + 8;
  return DescriptionBytes(placement.shape().name(), numbers) + placement.asked().size();
}

inline uint64_t DescriptionBytes(const Placements& placements) {
  uint64_t bytes = 0;
  for (const v1::Placement& placement : placements) bytes += DescriptionBytes(placement);
  return bytes;
}

}  // namespace sluice
