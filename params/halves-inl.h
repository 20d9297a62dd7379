// Loads and stores of the three float types. Highway includes this once for each instruction set.
// Its own conversions round differently from one set to the next, so these work on the bits.
#if defined(SLUICE_PARAMS_HALVES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_PARAMS_HALVES_INL_H_
#undef SLUICE_PARAMS_HALVES_INL_H_
#else
#define SLUICE_PARAMS_HALVES_INL_H_
#endif

#include <hwy/highway.h>

#include "sluice/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::params::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int32_t kFloatInfinity = 0x7f800000;
constexpr int32_t kHalfInfinity = 0x7c00;
// The difference of the exponent biases, at float32's exponent.
constexpr int32_t kRebias = (127 - 15) << 23;

template <class D>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const std::byte* data, DType dtype, size_t i) {
  if (dtype == DType::kFloat32) return hn::LoadU(d, reinterpret_cast<const float*>(data) + i);
  const hn::RebindToSigned<D> di;
  const auto bits = hn::PromoteTo(
      di, hn::LoadU(hn::Rebind<uint16_t, D>(), reinterpret_cast<const uint16_t*>(data) + i));
  const auto high = hn::BitCast(d, hn::ShiftLeft<16>(bits));
  if (dtype == DType::kBFloat16) return high;

  const auto size = hn::And(bits, hn::Set(di, 0x7fff));
  const auto bias = hn::IfThenElse(hn::Lt(size, hn::Set(di, kHalfInfinity)), hn::Set(di, kRebias),
                                   hn::Set(di, 2 * kRebias));
  const auto normal = hn::Add(hn::ShiftLeft<13>(size), bias);
  const auto subnormal = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, size), hn::Set(d, 0x1p-24f)));
  const auto result = hn::IfThenElse(hn::Lt(size, hn::Set(di, 0x400)), subnormal, normal);
  return hn::CopySignToAbs(hn::BitCast(d, result), high);
}

// Drops the low `kBits` bits, rounding to nearest even.
template <int kBits, class DI>
HWY_INLINE hn::Vec<DI> RoundOff(DI di, hn::Vec<DI> bits) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(di, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(di, (1 << (kBits - 1)) - 1)));
}

// `size` holds the bits of float32 values from 0 to infinity.
template <class D, class VI>
HWY_INLINE VI RoundToFloat16(D d, VI size) {
  const hn::RebindToSigned<D> di;
  const auto normal =
      hn::Min(RoundOff<13>(di, hn::Sub(size, hn::Set(di, kRebias))), hn::Set(di, kHalfInfinity));
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds.
  const auto half = hn::Set(d, 0.5f);
  const auto subnormal =
      hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, size), half)), hn::BitCast(di, half));
  return hn::IfThenElse(hn::Lt(size, hn::Set(di, kRebias + (1 << 23))), subnormal, normal);
}

template <class D>
HWY_INLINE void StoreFloats(hn::Vec<D> values, D d, std::byte* data, DType dtype, size_t i) {
  if (dtype == DType::kFloat32) return hn::StoreU(values, d, reinterpret_cast<float*>(data) + i);
  const hn::RebindToSigned<D> di;
  const hn::Rebind<uint16_t, D> d16;
  const auto bits = hn::BitCast(di, values);
  const auto size = hn::And(bits, hn::Set(di, 0x7fffffff));
  const auto number = hn::Min(size, hn::Set(di, kFloatInfinity));
  const auto rounded =
      dtype == DType::kBFloat16 ? RoundOff<16>(di, number) : RoundToFloat16(d, number);
  const auto result = hn::IfThenElse(hn::Eq(size, number), rounded, hn::Set(di, 0x7fff));
  const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
  hn::StoreU(hn::DemoteTo(d16, hn::Or(result, sign)), d16, reinterpret_cast<uint16_t*>(data) + i);
}

}  // namespace sluice::params::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
