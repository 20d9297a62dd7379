#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/tensor.h"

namespace sluice {

// A rectangular slice of a tensor: a range of indexes in each dimension.
struct Box {
  static Box All(const Dims& whole) { return {Dims(whole.size()), whole}; }

  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 is in the comparison that the compiler writes.
  auto operator<=>(const Box&) const = default;

  int64_t numel() const;
  // What it has of rows [begin, end), as a box in those rows. Nothing if that has no element.
  std::optional<Box> InRows(int64_t begin, int64_t end) const;
  // "[0:4, 8:16]"
  std::string ToString() const;

  Dims offsets;
  Dims dims;
};

// Both require `whole` dims that ByteSize accepts.
absl::Status CheckBox(const Box& box, const Dims& whole);
// Fails unless each element is in exactly one of the boxes.
absl::Status CheckTiling(std::vector<Box> boxes, const Dims& whole);

// Where the bytes of a box are in a row-major tensor: in runs of equal size, in rising order. Those
// runs, one after another, are the box's own bytes.
class BoxRuns {
 public:
  // Requires a box that CheckBox accepts.
  BoxRuns(DType dtype, const Dims& whole, const Box& box);

  bool operator==(const BoxRuns&) const = default;

  uint64_t count() const { return count_; }
  uint64_t run_bytes() const { return run_bytes_; }
  uint64_t bytes() const { return count_ * run_bytes_; }
  // Where that run begins in the tensor.
  uint64_t Start(uint64_t run) const;

  // Copies `size` of the box's bytes, from its byte `first` on, out of the tensor.
  void Gather(const std::byte* tensor, uint64_t first, uint64_t size, std::byte* to) const;
  // Copies all of the box's bytes into the tensor.
  void Scatter(const std::byte* from, std::byte* tensor) const;

 private:
  struct Step {
    bool operator==(const Step&) const = default;

    uint64_t count;
    uint64_t stride;
  };

  uint64_t first_byte_ = 0;
  uint64_t run_bytes_;
  uint64_t count_ = 1;
  // The dimensions outside a run, the innermost first.
  std::vector<Step> steps_;
};

}  // namespace sluice
