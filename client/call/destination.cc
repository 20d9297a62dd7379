#include "client/call/destination.h"

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {

absl::StatusOr<LoDTensor> Destination::Existing(const std::string& name) const {
  if (in_place) {
    absl::StatusOr<Variable> found = scope.FindLocal(name);
    if (found.ok() && std::holds_alternative<LoDTensor>(*found)) {
      return std::get<LoDTensor>(*std::move(found));
    }
  }
  return absl::NotFoundError("");
}

absl::StatusOr<Buffer> Destination::ForDense(const std::string& name, DType dtype,
                                             const Dims& dims) const {
  if (const absl::StatusOr<LoDTensor> existing = Existing(name); existing.ok()) {
    if (existing->dtype() == dtype && existing->dims() == dims) return existing->buffer();
    return InvalidArgument("it is ", FormatShape(dtype, dims), ", but the tensor to fill is ",
                           FormatShape(existing->dtype(), existing->dims()));
  }
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  return Buffer::Allocate(bytes, place);
}

absl::StatusOr<Buffer> Destination::ForRows(const std::string& name, const Dims& dims) const {
  absl::StatusOr<Buffer> memory = ForDense(name, DType::kFloat32, dims);
  if (memory.ok() || never_replaces) return memory;
  return Destination{scope, place}.ForDense(name, DType::kFloat32, dims);
}

absl::StatusOr<Buffer> Destination::For(const std::string& name, const v1::Value& shape) const {
  ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(shape));
  if (in_place && shape.kind() == v1::Value::LOD_TENSOR) {
    return ForDense(name, static_cast<DType>(shape.dtype()), DimsOf(shape));
  }
  return Buffer::Allocate(bytes, shape.kind() == v1::Value::NCCL_ID ? Place::Host() : place);
}

void Destination::Protect(const std::string& name, Fence& fence) const {
  if (const absl::StatusOr<LoDTensor> existing = Existing(name); existing.ok()) {
    fence.Cover(existing->place());
  }
}

}  // namespace sluice
