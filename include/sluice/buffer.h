#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"

struct CUstream_st;

namespace sluice {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kGiB = 1024 * kMiB;

// The same type as cudaStream_t. Null is the default stream.
using Stream = CUstream_st*;

// Where bytes live.
struct Place {
  enum class Kind { kHost, kPinned, kCuda };

  static constexpr Place Host() { return {}; }
  static constexpr Place Pinned() { return {Kind::kPinned}; }
  static constexpr Place Cuda(int device = 0) { return {Kind::kCuda, device}; }

  bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Place&) const = default;

  Kind kind = Kind::kHost;
  int device = 0;
};

// The number of usable GPUs: 0 without a driver, and in a build without CUDA.
int GpuCount();

// A counted reference to bytes. Copies and slices share them, and the last one frees them.
class Buffer {
 public:
  Buffer() = default;

  // Refers to memory that `owner` keeps alive. With a null owner, the caller must outlast every
  // reference, including those that a call in flight holds.
  Buffer(void* data, size_t size, Place place, std::shared_ptr<void> owner)
      : owner_(std::move(owner)),
        data_(static_cast<std::byte*>(data)),
        size_(size),
        place_(place) {}

  // Uninitialised memory. Large host blocks and all pinned blocks come from pools.
  static absl::StatusOr<Buffer> Allocate(size_t size, Place place = Place::Host());

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  Place place() const { return place_; }

  // Requires offset + size <= size().
  Buffer Slice(size_t offset, size_t size) const { return {data_ + offset, size, place_, owner_}; }

  // Whether this is the only reference, so that writing disturbs no reader.
  bool unique() const;

 private:
  std::shared_ptr<void> owner_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  Place place_;
};

}  // namespace sluice
