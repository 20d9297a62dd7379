#include "sluice/tensor.h"

#include <cstring>

#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

struct DTypeFacts {
  std::string_view name;
  size_t size;
};

constexpr DTypeFacts FactsOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return {"bool", 1};
    case DType::kInt8:
      return {"int8", 1};
    case DType::kUInt8:
      return {"uint8", 1};
    case DType::kInt16:
      return {"int16", 2};
    case DType::kInt32:
      return {"int32", 4};
    case DType::kInt64:
      return {"int64", 8};
    case DType::kFloat16:
      return {"float16", 2};
    case DType::kBFloat16:
      return {"bfloat16", 2};
    case DType::kFloat32:
      return {"float32", 4};
    case DType::kFloat64:
      return {"float64", 8};
    case DType::kComplex64:
      return {"complex64", 8};
    case DType::kComplex128:
      return {"complex128", 16};
    case DType::kFloat8E4M3:
      return {"float8_e4m3fn", 1};
    case DType::kFloat8E5M2:
      return {"float8_e5m2", 1};
    case DType::kUInt16:
      return {"uint16", 2};
    case DType::kUInt32:
      return {"uint32", 4};
    case DType::kUInt64:
      return {"uint64", 8};
  }
  return {"unknown", 1};
}

}  // namespace

size_t SizeOf(DType dtype) { return FactsOf(dtype).size; }

std::string_view NameOf(DType dtype) { return FactsOf(dtype).name; }

absl::StatusOr<LoDTensor> LoDTensor::Allocate(DType dtype, Dims dims, Place place) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  ASSIGN_OR_RETURN(Buffer buffer, Buffer::Allocate(bytes, place));
  return LoDTensor(dtype, std::move(dims), std::move(buffer));
}

absl::StatusOr<LoDTensor> LoDTensor::Zeros(DType dtype, Dims dims, Place place) {
  ASSIGN_OR_RETURN(LoDTensor tensor, Allocate(dtype, std::move(dims), place));
  const Buffer& buffer = tensor.buffer();
  if (buffer.size() == 0) return tensor;
  if (place.is_cuda()) {
    ASSIGN_OR_RETURN(Stream stream, gpu::ThreadStream(place.device));
    RETURN_IF_ERROR(gpu::ZeroAsync(place.device, buffer.data(), buffer.size(), stream));
    RETURN_IF_ERROR(gpu::Synchronize(place.device, stream));
  } else {
    std::memset(buffer.data(), 0, buffer.size());
  }
  return tensor;
}

absl::StatusOr<LoDTensor> LoDTensor::Wrap(DType dtype, Dims dims, Buffer buffer) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  if (bytes != buffer.size()) {
    return InvalidArgument(FormatShape(dtype, dims), " needs ", bytes, " bytes but there are ",
                           buffer.size());
  }
  return LoDTensor(dtype, std::move(dims), std::move(buffer));
}

absl::Status LoDTensor::SetLoD(LoD lod) {
  RETURN_IF_ERROR(CheckLoD(lod, dims_));
  lod_ = std::move(lod);
  return absl::OkStatus();
}

absl::StatusOr<LoDTensor> LoDTensor::Reshape(Dims dims) const {
  return Wrap(dtype_, std::move(dims), buffer_);
}

absl::StatusOr<LoDTensor> LoDTensor::CopyTo(Place place, Stream stream) const {
  LoDTensor copy = *this;
  ASSIGN_OR_RETURN(copy.buffer_, Buffer::Allocate(buffer_.size(), place));
  RETURN_IF_ERROR(CopyBytes(copy.buffer_, buffer_, stream));
  return copy;
}

}  // namespace sluice
