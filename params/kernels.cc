#include "params/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "params/kernels.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "params/halves-inl.h"
#include "params/step_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::params::HWY_NAMESPACE {
namespace {

// Each loop runs on whole vectors, and then the same code on single lanes.
using Wide = hn::CappedTag<float, 16>;
using Single = hn::CappedTag<float, 1>;

// Several terms are summed this many elements at a time, so that the sum stays in the L1 cache.
constexpr size_t kBlock = 1024;
// How many scattered rows are on their way from memory.
constexpr size_t kRowsAhead = 16;
// Dense arrays are prefetched in runs of this many elements, this far ahead.
constexpr size_t kPrefetchRun = 64;
constexpr size_t kElementsAhead = 128;

HWY_INLINE void PrefetchRow(const float* row, size_t width) {
  if (row == nullptr) return;
  // The processor follows longer rows by itself.
  const size_t count = std::min<size_t>(width, 64);
  for (size_t i = 0; i < count; i += 16) __builtin_prefetch(row + i);
  __builtin_prefetch(row + count - 1);
}

// The processor's own prefetcher falls behind on several arrays at once.
HWY_INLINE void PrefetchRun(const float* array, size_t at) {
  if (array == nullptr) return;
  for (size_t i = 0; i < kPrefetchRun; i += 16) __builtin_prefetch(array + at + kElementsAhead + i);
}

// gradient[0] belongs to element `begin`.
template <Formula kFormula>
HWY_INLINE void StepRange(const Rule& rule, const float* gradient, float weight, const Arrays& from,
                          const Arrays& to, size_t begin, size_t end) {
  size_t i = begin;
  for (; i + hn::Lanes(Wide()) <= end; i += hn::Lanes(Wide())) {
    StepLanes<kFormula>(Wide(), rule, gradient + (i - begin), weight, from, to, i);
  }
  for (; i < end; ++i) {
    StepLanes<kFormula>(Single(), rule, gradient + (i - begin), weight, from, to, i);
  }
}

template <class D>
HWY_INLINE void AddLanes(D d, const Term& term, size_t i, float* sum) {
  const auto scaled = Scale(d, term.weight, LoadFloats(d, term.data, term.dtype, i));
  hn::StoreU(hn::Add(hn::LoadU(d, sum), scaled), d, sum);
}

HWY_INLINE void AddRange(const Term term, size_t begin, size_t count, float* sum) {
  size_t i = 0;
  for (; i + hn::Lanes(Wide()) <= count; i += hn::Lanes(Wide())) {
    AddLanes(Wide(), term, begin + i, sum + i);
  }
  for (; i < count; ++i) AddLanes(Single(), term, begin + i, sum + i);
}

template <DType kDType, class D>
HWY_INLINE void SumPairLanes(D d, float weight, const RowPair& pair, const float* before,
                             size_t i) {
  const auto scaled = Scale(d, weight, LoadFloats(d, pair.from, kDType, i));
  hn::StoreU(hn::Add(hn::LoadU(d, before), scaled), d, reinterpret_cast<float*>(pair.to) + i);
}

// A first row is added to empty sums instead of `to`. That takes no branch, which would often be
// mispredicted.
template <DType kDType>
void SumRowPairsOf(float weight, size_t width, std::span<const RowPair> pairs) {
  std::array<float, 16> empty;
  empty.fill(kEmptySum);
  const size_t whole = width - width % hn::Lanes(Wide());
  const size_t floats_to_read = kDType == DType::kFloat32 ? width : (width + 1) / 2;
  for (size_t ahead = 0; ahead < pairs.size() + kRowsAhead; ++ahead) {
    if (ahead < pairs.size()) {
      PrefetchRow(reinterpret_cast<const float*>(pairs[ahead].from), floats_to_read);
      PrefetchRow(reinterpret_cast<const float*>(pairs[ahead].to), width);
    }
    if (ahead < kRowsAhead) continue;
    const RowPair pair = pairs[ahead - kRowsAhead];
    const std::array<const float*, 2> starts = {reinterpret_cast<float*>(pair.to), empty.data()};
    const float* before = starts[pair.first];
    const size_t mask = size_t{pair.first} - 1;
    for (size_t i = 0; i < whole; i += hn::Lanes(Wide()))
      SumPairLanes<kDType>(Wide(), weight, pair, before + (i & mask), i);
    for (size_t i = whole; i < width; ++i)
      SumPairLanes<kDType>(Single(), weight, pair, before + (i & mask), i);
  }
}

// The rule and the arrays come by value, so that stores cannot alias them.
template <Formula kFormula>
void StepElementsWith(const Rule rule, std::span<const Term> terms, size_t begin, size_t end,
                      const Arrays from, const Arrays to) {
  const bool direct = terms.size() == 1 && terms[0].dtype == DType::kFloat32;
  alignas(64) std::array<float, kBlock> sum;
  for (size_t at = begin; at < end; at += kBlock) {
    const size_t count = std::min(kBlock, end - at);
    if (!direct) {
      std::fill_n(sum.data(), count, kEmptySum);
      for (const Term& term : terms) AddRange(term, at, count, sum.data());
    }
    const float* gradient =
        direct ? reinterpret_cast<const float*>(terms[0].data) + at : sum.data();
    const float weight = direct ? terms[0].weight : 1;
    for (size_t i = at; i < at + count; i += kPrefetchRun) {
      if (i + kElementsAhead + kPrefetchRun <= end) {
        PrefetchRun(direct ? gradient + (i - at) : nullptr, 0);
        for (const float* array : {from.value, from.state[0], from.state[1]}) PrefetchRun(array, i);
      }
      StepRange<kFormula>(rule, gradient + (i - at), weight, from, to, i,
                          std::min(i + kPrefetchRun, at + count));
    }
  }
}

// Sums in eight strands whatever the vector size, which fixes the rounding.
HWY_INLINE float MeanSquare(const float* gradient, float weight, size_t width) {
  std::array<float, 8> s{};
  size_t i = 0;
  for (; i + 8 <= width; i += 8) {
    for (size_t j = 0; j < 8; ++j) s[j] += (weight * gradient[i + j]) * (weight * gradient[i + j]);
  }
  float sum = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
  for (; i < width; ++i) sum += (weight * gradient[i]) * (weight * gradient[i]);
  return sum / static_cast<float>(width);
}

template <Formula kFormula>
void StepRowsWith(const Rule rule, std::span<const Arrays> rows, size_t width,
                  const float* gradient, float weight) {
  constexpr bool kRowWise = kFormula == Formula::kRowAdagrad;
  for (size_t ahead = 0; ahead < rows.size() + kRowsAhead; ++ahead) {
    if (ahead < rows.size()) {
      PrefetchRow(rows[ahead].value, width);
      for (float* state : rows[ahead].state) PrefetchRow(state, kRowWise ? 1 : width);
    }
    if (ahead < kRowsAhead) continue;
    const Arrays row = rows[ahead - kRowsAhead];
    if (row.value == nullptr) continue;
    const float* g = gradient + (ahead - kRowsAhead) * width;
    if constexpr (kRowWise) {
      float& squares = *row.state[0];
      squares += MeanSquare(g, weight, width);
      const Rule sgd{.lr = rule.lr / (std::sqrt(squares) + rule.eps)};
      StepRange<Formula::kSgd>(sgd, g, weight, row, row, 0, width);
    } else {
      StepRange<kFormula>(rule, g, weight, row, row, 0, width);
    }
  }
}

// The finaliser of MurmurHash3.
template <class DU>
HWY_INLINE hn::Vec<DU> Scramble(DU du, hn::Vec<DU> x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(du, 0x85ebca6b));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(du, 0xc2b2ae35));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

template <class D>
HWY_INLINE void UniformLanes(D d, uint64_t seed, float scale, uint32_t i, float* out) {
  const hn::RebindToUnsigned<D> du;
  const hn::RebindToSigned<D> di;
  const auto counter = hn::Xor(hn::Iota(du, i), hn::Set(du, static_cast<uint32_t>(seed)));
  const auto bits = Scramble(du, hn::Add(Scramble(du, counter), hn::Set(du, seed >> 32)));
  const auto odd = hn::Or(hn::ShiftRight<7>(hn::BitCast(di, bits)), hn::Set(di, 1));
  const auto unit = Scale(d, 0x1p-24f, hn::ConvertTo(d, odd));
  // Adding 0 turns -0 into 0.
  hn::StoreU(hn::Add(Scale(d, scale, unit), hn::Zero(d)), d, out + i);
}

// An exponent of all ones carries into the sign bit when one is added to it.
template <typename Bits>
bool ExponentsBelow(const std::byte* data, size_t count, Bits exponent) {
  const hn::ScalableTag<Bits> d;
  const auto one = static_cast<Bits>(exponent & -exponent);
  auto carries = hn::Zero(d);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto bits = hn::LoadU(d, reinterpret_cast<const Bits*>(data) + i);
    carries = hn::Or(carries, hn::Add(hn::And(bits, hn::Set(d, exponent)), hn::Set(d, one)));
  }
  for (; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    if ((bits & exponent) == exponent) return false;
  }
  return hn::AllFalse(d, hn::TestBit(carries, hn::Set(d, static_cast<Bits>(exponent + one))));
}

}  // namespace

void StepElementsImpl(const Rule& rule, std::span<const Term> terms, size_t begin, size_t end,
                      const Arrays& from, const Arrays& to) {
  switch (rule.formula) {
    case Formula::kSgd:
      return StepElementsWith<Formula::kSgd>(rule, terms, begin, end, from, to);
    case Formula::kMomentum:
      return StepElementsWith<Formula::kMomentum>(rule, terms, begin, end, from, to);
    case Formula::kAdagrad:
      return StepElementsWith<Formula::kAdagrad>(rule, terms, begin, end, from, to);
    case Formula::kAdam:
      return StepElementsWith<Formula::kAdam>(rule, terms, begin, end, from, to);
    case Formula::kFtrl:
      return StepElementsWith<Formula::kFtrl>(rule, terms, begin, end, from, to);
    case Formula::kRowAdagrad:
      return;
  }
}

void StepRowsImpl(const Rule& rule, std::span<const Arrays> rows, size_t width,
                  const float* gradient, float weight) {
  switch (rule.formula) {
    case Formula::kSgd:
      return StepRowsWith<Formula::kSgd>(rule, rows, width, gradient, weight);
    case Formula::kMomentum:
      return StepRowsWith<Formula::kMomentum>(rule, rows, width, gradient, weight);
    case Formula::kAdagrad:
      return StepRowsWith<Formula::kAdagrad>(rule, rows, width, gradient, weight);
    case Formula::kRowAdagrad:
      return StepRowsWith<Formula::kRowAdagrad>(rule, rows, width, gradient, weight);
    case Formula::kAdam:
      return StepRowsWith<Formula::kAdam>(rule, rows, width, gradient, weight);
    case Formula::kFtrl:
      return StepRowsWith<Formula::kFtrl>(rule, rows, width, gradient, weight);
  }
}

void AddRowsImpl(const Term& term, std::span<const int64_t> targets, size_t width, int64_t begin,
                 int64_t end, float* sum) {
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] < begin || targets[i] >= end) continue;
    AddRange(term, i * width, width, sum + (targets[i] - begin) * width);
  }
}

void SumRowPairsImpl(DType dtype, float weight, size_t width, std::span<const RowPair> pairs) {
  switch (dtype) {
    case DType::kFloat16:
      return SumRowPairsOf<DType::kFloat16>(weight, width, pairs);
    case DType::kBFloat16:
      return SumRowPairsOf<DType::kBFloat16>(weight, width, pairs);
    default:
      return SumRowPairsOf<DType::kFloat32>(weight, width, pairs);
  }
}

void AddElementsImpl(const Term& term, size_t begin, size_t count, float* sum) {
  AddRange(term, begin, count, sum);
}

void SumListedRowsImpl(const float* const* rows, size_t width, std::span<const uint32_t> sources,
                       const float* weights, std::span<const int64_t> starts, float* out) {
  const size_t lanes = hn::Lanes(Wide());
  for (size_t b = 0; b + 1 < starts.size(); ++b, out += width) {
    std::fill_n(out, width, 0.0f);
    for (size_t i = starts[b]; i < starts[b + 1]; ++i) {
      if (i + kRowsAhead < sources.size()) PrefetchRow(rows[sources[i + kRowsAhead]], width);
      const float* row = rows[sources[i]];
      const float weight = weights != nullptr ? weights[i] : 1;
      const auto add = [&](auto d, size_t j) HWY_ATTR {
        hn::StoreU(hn::Add(hn::LoadU(d, out + j), Scale(d, weight, hn::LoadU(d, row + j))), d,
                   out + j);
      };
      size_t j = 0;
      for (; j + lanes <= width; j += lanes) add(Wide(), j);
      for (; j < width; ++j) add(Single(), j);
    }
  }
}

void GatherRowsImpl(std::span<const float* const> rows, size_t width, float* out, bool uncached) {
  constexpr size_t kLine = 64;
  const Wide d;
  const bool streams =
      uncached && (reinterpret_cast<uintptr_t>(out) | width * sizeof(float)) % kLine == 0;
  for (size_t i = 0; i < std::min(kRowsAhead, rows.size()); ++i) PrefetchRow(rows[i], width);
  for (size_t i = 0; i < rows.size(); ++i, out += width) {
    if (i + kRowsAhead < rows.size()) PrefetchRow(rows[i + kRowsAhead], width);
    const float* row = rows[i];
    if (row == nullptr) continue;
    size_t j = 0;
    for (; streams && j < width; j += hn::Lanes(d)) hn::Stream(hn::LoadU(d, row + j), d, out + j);
    for (; j + hn::Lanes(d) <= width; j += hn::Lanes(d)) {
      hn::StoreU(hn::LoadU(d, row + j), d, out + j);
    }
    for (; j < width; ++j) out[j] = row[j];
  }
  if (streams) hwy::FlushStream();
}

void FillUniformImpl(uint64_t seed, float scale, size_t count, float* out) {
  size_t i = 0;
  for (; i + hn::Lanes(Wide()) <= count; i += hn::Lanes(Wide()))
    UniformLanes(Wide(), seed, scale, i, out);
  for (; i < count; ++i) UniformLanes(Single(), seed, scale, i, out);
}

void ConvertElementsImpl(const std::byte* in, DType from, size_t count, std::byte* out, DType to) {
  size_t i = 0;
  for (; i + hn::Lanes(Wide()) <= count; i += hn::Lanes(Wide())) {
    StoreFloats(LoadFloats(Wide(), in, from, i), Wide(), out, to, i);
  }
  for (; i < count; ++i) StoreFloats(LoadFloats(Single(), in, from, i), Single(), out, to, i);
}

bool ElementsFiniteImpl(const std::byte* data, DType dtype, size_t count) {
  if (dtype == DType::kFloat32) return ExponentsBelow<uint32_t>(data, count, kFloatInfinity);
  return ExponentsBelow<uint16_t>(data, count,
                                  dtype == DType::kFloat16 ? kHalfInfinity : kFloatInfinity >> 16);
}

}  // namespace sluice::params::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::params {

HWY_EXPORT(StepElementsImpl);
HWY_EXPORT(StepRowsImpl);
HWY_EXPORT(AddRowsImpl);
HWY_EXPORT(SumRowPairsImpl);
HWY_EXPORT(AddElementsImpl);
HWY_EXPORT(SumListedRowsImpl);
HWY_EXPORT(GatherRowsImpl);
HWY_EXPORT(FillUniformImpl);
HWY_EXPORT(ConvertElementsImpl);
HWY_EXPORT(ElementsFiniteImpl);

void StepElements(const Rule& rule, std::span<const Term> terms, size_t begin, size_t end,
                  const Arrays& from, const Arrays& to) {
  HWY_DYNAMIC_DISPATCH(StepElementsImpl)(rule, terms, begin, end, from, to);
}

void StepRows(const Rule& rule, std::span<const Arrays> rows, size_t width, const float* gradient,
              float weight) {
  HWY_DYNAMIC_DISPATCH(StepRowsImpl)(rule, rows, width, gradient, weight);
}

void AddRows(const Term& term, std::span<const int64_t> targets, size_t width, int64_t begin,
             int64_t end, float* sum) {
  HWY_DYNAMIC_DISPATCH(AddRowsImpl)(term, targets, width, begin, end, sum);
}

void SumRowPairs(DType dtype, float weight, size_t width, std::span<const RowPair> pairs) {
  HWY_DYNAMIC_DISPATCH(SumRowPairsImpl)(dtype, weight, width, pairs);
}

void AddElements(const Term& term, size_t begin, size_t count, float* sum) {
  HWY_DYNAMIC_DISPATCH(AddElementsImpl)(term, begin, count, sum);
}

void SumListedRows(const float* const* rows, size_t width, std::span<const uint32_t> sources,
                   const float* weights, std::span<const int64_t> starts, float* out) {
  HWY_DYNAMIC_DISPATCH(SumListedRowsImpl)(rows, width, sources, weights, starts, out);
}

void GatherRows(std::span<const float* const> rows, size_t width, float* out, bool uncached) {
  HWY_DYNAMIC_DISPATCH(GatherRowsImpl)(rows, width, out, uncached);
}

void FillUniform(uint64_t seed, float scale, size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(FillUniformImpl)(seed, scale, count, out);
}

void ConvertElements(const std::byte* in, DType from, size_t count, std::byte* out, DType to) {
  HWY_DYNAMIC_DISPATCH(ConvertElementsImpl)(in, from, count, out, to);
}

bool ElementsFinite(const std::byte* data, DType dtype, size_t count) {
  return HWY_DYNAMIC_DISPATCH(ElementsFiniteImpl)(data, dtype, count);
}

}  // namespace sluice::params
#endif
