#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "core/tensor/box.h"
#include "sluice/tensor.h"

namespace sluice {

// The elements in which two tensors of one shape differ, each as the XOR of its bits in both. So a
// delta leads from either tensor to the other. It is in host memory, and copies share its bytes.
//
// A tensor is seen as units, which are its elements, or the halves of those of 16 bytes, and the
// units fall into blocks. With no change the encoding is empty, and otherwise it has in turn:
//
//   ends     A uint64 for each block: the changes up to its end.
//   flips    A unit for each change, and a byte more if that makes the size even.
//   offsets  A uint16 for each change: its unit's place in the block. They rise within a block.
class Delta {
 public:
  static constexpr uint64_t kUnitsOfBlock = 1 << 16;

  using Allocator = absl::FunctionRef<absl::StatusOr<Buffer>(size_t size)>;

  // No change, to a tensor of that many bytes.
  Delta(DType dtype, uint64_t tensor_bytes)
      : unit_(std::min<uint32_t>(SizeOf(dtype), 8)), tensor_bytes_(tensor_bytes) {}

  // One for the same kind of tensor, from bytes that nobody has checked yet.
  absl::StatusOr<Delta> Parse(Buffer encoded) const;
  // One for the same kind of tensor, whose three arrays the caller must fill.
  absl::StatusOr<Delta> WithRoomFor(uint64_t changes, Allocator allocate) const;
  // Whether that many changes take much less room than the tensor itself. No other delta is sent.
  bool IsWorthwhile(uint64_t changes) const { return BytesFor(changes) <= tensor_bytes_ / 4 * 3; }

  uint32_t unit() const { return unit_; }
  uint64_t tensor_bytes() const { return tensor_bytes_; }
  uint64_t blocks() const { return (tensor_bytes_ / unit_ + kUnitsOfBlock - 1) / kUnitsOfBlock; }
  uint64_t changes() const { return changes_; }
  const Buffer& encoded() const { return encoded_; }
  // The encoding as uint8.
  LoDTensor AsTensor() const;

  // These require a change.
  uint64_t* ends() const { return reinterpret_cast<uint64_t*>(encoded_.data()); }
  std::byte* flips() const { return encoded_.data() + blocks() * sizeof(uint64_t); }
  uint16_t* offsets() const {
    return reinterpret_cast<uint16_t*>(encoded_.data() + encoded_.size()) - changes_;
  }
  uint64_t BeginOfBlock(uint64_t block) const { return block > 0 ? ends()[block - 1] : 0; }

 private:
  uint64_t BytesFor(uint64_t changes) const;

  uint32_t unit_;
  uint64_t tensor_bytes_;
  uint64_t changes_ = 0;
  Buffer encoded_;
};

// Calls run(Unit()), with the unsigned integer type of that many bytes.
template <typename Run>
void WithUnitType(uint32_t unit, const Run& run) {
  if (unit == 1) run(uint8_t());
  if (unit == 2) run(uint16_t());
  if (unit == 4) run(uint32_t());
  if (unit == 8) run(uint64_t());
}

// The delta of a box of some tensor.
struct PlacedDelta {
  Delta delta;
  BoxRuns where;
};

// Returns what all of `deltas` together do to the box `wanted` of their tensor. They may overlap.
absl::StatusOr<Delta> CombineDeltas(DType dtype, std::span<const PlacedDelta> deltas,
                                    const BoxRuns& wanted, const MemoryBudget& budget);

}  // namespace sluice
