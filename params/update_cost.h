#pragma once

#include <cstdint>

// Upper bounds on the memory that a sparse update takes. A server reserves by them, and a client
// tells by them whether a push fits the room that its servers have granted.
namespace sluice::params {

// The sum of the rows, and for each id its place in the lists and the hash table of an update.
inline uint64_t ScratchBytesOfRows(uint64_t rows, uint64_t width) {
  return rows * (width * sizeof(float) + 48);
}

// New rows of `stride` floats with their optimizer state, and their entries in an index that has
// just doubled.
inline uint64_t GrowthBytesOfRows(uint64_t rows, uint64_t stride) {
  return rows * (stride * sizeof(float) + 48);
}

// No optimizer keeps more than two floats for a weight.
inline uint64_t LargestStride(uint64_t width) { return 3 * width; }

}  // namespace sluice::params
