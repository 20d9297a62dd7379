#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "proto/sluice.pb.h"
#include "sluice/tensor.h"

namespace sluice {

// The gradients of a push whose payload is still on its way. It checks each range for NaN and
// infinity as that lands, while it is in the cache, which spares a later pass. Thread-safe.
class ArrivingPush {
 public:
  struct Part {
    std::string name;
    bool is_dense = false;
    LoDTensor elements;
    // Where they begin in the payload.
    uint64_t offset = 0;
  };

  // `blobs` are what AllocateBlobs gave for the request. Null unless that has gradients, all of
  // them plain and of a type that trains.
  static std::shared_ptr<ArrivingPush> Of(const v1::Request& request,
                                          std::span<const Buffer> blobs);

  // By rising offset.
  const std::vector<Part>& parts() const { return parts_; }

  // Returns false if that range of the payload may hold an element that is not finite.
  bool Check(uint64_t offset, uint64_t size);
  // Whether every element has passed.
  bool is_finite() const { return unchecked_bytes_ == 0; }

 private:
  std::vector<Part> parts_;
  std::atomic<uint64_t> unchecked_bytes_ = 0;
};

// Calls visit(index, begin, end) with the bytes of each part that lie in a range of the payload.
template <typename Visit>
void ForEachPartIn(std::span<const ArrivingPush::Part> parts, uint64_t offset, uint64_t size,
                   const Visit& visit) {
  const auto end_of = [](const auto& part) { return part.offset + part.elements.buffer().size(); };
  auto part = std::ranges::upper_bound(parts, offset, {}, end_of);
  for (; part != parts.end() && part->offset < offset + size; ++part) {
    visit(part - parts.begin(), std::max(offset, part->offset) - part->offset,
          std::min(offset + size, end_of(*part)) - part->offset);
  }
}

}  // namespace sluice
