#include "collective/backend/arithmetic.h"

#include <Eigen/Core>
#include <cstdint>
#include <type_traits>

#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice::collective {
namespace {

// Calls `visit` with a value of the dtype's C++ type. Bool counts as uint8.
template <typename Visit>
auto WithElement(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kFloat16:
      return visit(Eigen::half{});
    case DType::kBFloat16:
      return visit(Eigen::bfloat16{});
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    default:
      return visit(uint8_t{});
  }
}

// Integers wrap around, and min and max pass over NaN, as they do in NCCL.
template <ReduceOp kOp, typename T>
T Apply(T a, T b) {
  if constexpr (kOp == ReduceOp::kSum && std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  } else if constexpr (kOp == ReduceOp::kSum) {
    return a + b;
  } else {
    const bool better = kOp == ReduceOp::kMin ? b < a : a < b;
    return better || Eigen::numext::isnan(a) ? b : a;
  }
}

template <ReduceOp kOp, typename T>
void CombineElements(void* out, const void* a, const void* b, size_t count) {
  T* const result = static_cast<T*>(out);
  const T* const left = static_cast<const T*>(a);
  const T* const right = static_cast<const T*>(b);
  // The compiler's check for overlap would send the usual in-place call to a scalar loop.
  if (result == left) {
    for (size_t i = 0; i < count; ++i) result[i] = Apply<kOp>(result[i], right[i]);
  } else {
    for (size_t i = 0; i < count; ++i) result[i] = Apply<kOp>(left[i], right[i]);
  }
}

}  // namespace

absl::Status CheckArithmetic(DType dtype) {
  if (!IsOnlyStored(dtype)) return absl::OkStatus();
  return InvalidArgument(NameOf(dtype), " can be broadcast and gathered, but not reduced");
}

Combine CombineFor(Reduction reduction) {
  return WithElement(reduction.dtype, [&]<typename T>(T) -> Combine {
    if (reduction.op == ReduceOp::kMin) return CombineElements<ReduceOp::kMin, T>;
    if (reduction.op == ReduceOp::kMax || reduction.dtype == DType::kBool) {
      return CombineElements<ReduceOp::kMax, T>;
    }
    return CombineElements<ReduceOp::kSum, T>;
  });
}

void FinishMean(const Buffer& sum, Reduction reduction, int replicas) {
  if (reduction.op != ReduceOp::kMean || replicas == 1) return;
  WithElement(reduction.dtype, [&]<typename T>(T) {
    // Wide enough to hold the divisor.
    using Wide = std::conditional_t<std::is_arithmetic_v<T>, decltype(T() + T()), float>;
    for (T& value : std::span(reinterpret_cast<T*>(sum.data()), sum.size() / sizeof(T))) {
      value = static_cast<T>(static_cast<Wide>(value) / static_cast<Wide>(replicas));
    }
  });
}

}  // namespace sluice::collective
