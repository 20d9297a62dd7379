#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

// The numbers are Paddle's, and appear on the wire and in files.
enum class DType {
  kBool = 0,
  kInt16 = 1,
  kInt32 = 2,
  kInt64 = 3,
  kFloat16 = 4,
  kFloat32 = 5,
  kFloat64 = 6,
  kUInt8 = 20,
  kInt8 = 21,
  kBFloat16 = 22,
  // The rest can be stored and published, but Sluice does no arithmetic on them.
  kComplex64 = 23,
  kComplex128 = 24,
  kFloat8E4M3 = 32,
  kFloat8E5M2 = 33,
  kUInt16 = 36,
  kUInt32 = 37,
  kUInt64 = 38,
};

size_t SizeOf(DType dtype);
// NumPy's name, such as "float32".
std::string_view NameOf(DType dtype);

template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return DType::kInt8;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return DType::kUInt8;
  } else if constexpr (std::is_same_v<T, int16_t>) {
    return DType::kInt16;
  } else if constexpr (std::is_same_v<T, int32_t>) {
    return DType::kInt32;
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return DType::kInt64;
  } else if constexpr (std::is_same_v<T, uint16_t>) {
    return DType::kUInt16;
  } else if constexpr (std::is_same_v<T, uint32_t>) {
    return DType::kUInt32;
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    return DType::kUInt64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else {
    static_assert(std::is_same_v<T, double>, "no DType matches this type");
    return DType::kFloat64;
  }
}

// No dims is a scalar.
using Dims = std::vector<int64_t>;

// Levels of offsets that cut a tensor's rows into sequences. Offsets never decrease. Each level
// points into the next one, and the last points at rows.
using LoD = std::vector<std::vector<uint64_t>>;

// A dense row-major array, with optional sequence offsets. Dims, LoD and size always agree.
// Copies share the elements; use CopyTo for a separate set.
class LoDTensor {
 public:
  // float32 [0].
  LoDTensor() = default;

  // The elements are uninitialised.
  static absl::StatusOr<LoDTensor> Allocate(DType dtype, Dims dims, Place place = Place::Host());
  static absl::StatusOr<LoDTensor> Zeros(DType dtype, Dims dims, Place place = Place::Host());
  // Uses `buffer`, whose size must fit exactly, without a copy.
  static absl::StatusOr<LoDTensor> Wrap(DType dtype, Dims dims, Buffer buffer);

  // A host tensor of one dimension that takes over `values`.
  template <typename T>
  static LoDTensor FromVector(std::vector<T> values) {
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    return LoDTensor(DTypeOf<T>(), {static_cast<int64_t>(owner->size())},
                     Buffer(owner->data(), owner->size() * sizeof(T), Place::Host(), owner));
  }

  DType dtype() const { return dtype_; }
  const Dims& dims() const { return dims_; }
  const LoD& lod() const { return lod_; }
  const Buffer& buffer() const { return buffer_; }
  Place place() const { return buffer_.place(); }
  int64_t numel() const { return static_cast<int64_t>(buffer_.size() / SizeOf(dtype_)); }

  // The bytes seen as T, which is not checked against dtype(). On a GPU they are device memory.
  template <typename T>
  std::span<T> span() const {
    return {reinterpret_cast<T*>(buffer_.data()), buffer_.size() / sizeof(T)};
  }

  // Fails, changing nothing, if the offsets do not fit the rows.
  absl::Status SetLoD(LoD lod);

  // The same elements under other dims, without LoD.
  absl::StatusOr<LoDTensor> Reshape(Dims dims) const;

  // A finished copy, made after the work already queued on `stream`.
  absl::StatusOr<LoDTensor> CopyTo(Place place, Stream stream = nullptr) const;

 private:
  LoDTensor(DType dtype, Dims dims, Buffer buffer)
      : dtype_(dtype), dims_(std::move(dims)), buffer_(std::move(buffer)) {}

  DType dtype_ = DType::kFloat32;
  Dims dims_ = {0};
  LoD lod_;
  Buffer buffer_;
};

}  // namespace sluice
