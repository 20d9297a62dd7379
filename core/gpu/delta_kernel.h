#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

// The work on one block of a delta, which the CPU and the GPU do alike. core/tensor/delta.h says
// what the words mean. Compiled by nvcc as C++17, so it includes no other header of the project.
namespace sluice::gpu {

enum class DeltaPass : uint8_t {
  // Sets `count` to the units in which `data` differs from `before`, and sets `checksum`.
  kCount,
  // Lists those units in `offsets` and `flips`.
  kCollect,
  // The same, and makes `before` equal `data`. With null `offsets`, it only does the latter.
  kCollectAndCatchUp,
  // Applies the listed changes to `data`, and then sets `checksum`.
  kPatch,
  // The same, but may leave out the checksum.
  kPatchUnchecked,
};

struct DeltaBlock {
  std::byte* data;
  std::byte* before;
  uint16_t* offsets;
  std::byte* flips;
  // The number of the block's first 8 bytes in its tensor.
  uint64_t first_word;
  // The block's share of its tensor's checksum.
  uint64_t checksum;
  uint32_t bytes;
  uint32_t unit;
  uint32_t count;
};

// A tensor's checksum is the sum of a term for each 8 bytes, with zeros after the end. The term is
// the high half of a 128-bit product, XORed with the low half. Its factors are the word, XORed with
// its number plus one times kChecksumSalt, and kChecksumFactor.
inline constexpr uint64_t kChecksumSalt = 0x9e3779b97f4a7c15;
inline constexpr uint64_t kChecksumFactor = 0xbf58476d1ce4e5b9;

// Queues the pass on the current GPU. `blocks`, and their `offsets` and `flips`, are in pinned
// memory. Requires a block. Returns a cudaError_t.
int LaunchDeltaPass(DeltaPass pass, DeltaBlock* blocks, int64_t count, CUstream_st* stream);

}  // namespace sluice::gpu
