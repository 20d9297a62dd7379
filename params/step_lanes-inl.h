// Runs the optimizers' formulas on one vector in memory. Highway includes this once for each
// instruction set.
#if defined(SLUICE_PARAMS_STEP_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_PARAMS_STEP_LANES_INL_H_
#undef SLUICE_PARAMS_STEP_LANES_INL_H_
#else
#define SLUICE_PARAMS_STEP_LANES_INL_H_
#endif

#include <hwy/highway.h>

#include <cmath>

#include "params/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::params::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using hn::Abs;
using hn::Add;
using hn::And;
using hn::CopySign;
using hn::Div;
using hn::Gt;
using hn::IfThenElseZero;
using hn::Mul;
using hn::Set;
using hn::Sqrt;
using hn::Sub;
using hn::Zero;

template <class D>
HWY_INLINE hn::Vec<D> Power(D d, hn::Vec<D> x, float power) {
  if (power == 0.5f) return hn::Sqrt(x);
  std::array<float, 16> lanes;
  hn::StoreU(x, d, lanes.data());
  for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = std::pow(double{lanes[i]}, double{power});
  return hn::LoadU(d, lanes.data());
}

#define SLUICE_FORMULA HWY_INLINE
#include "params/formulas.inc"
#undef SLUICE_FORMULA

template <Formula kFormula, class D, class V = hn::Vec<D>>
HWY_INLINE void StepLanes(D d, const Rule& rule, const float* gradient, float weight,
                          const Arrays& from, const Arrays& to, size_t i) {
  V p = hn::LoadU(d, from.value + i);
  V g = Scale(d, weight, hn::LoadU(d, gradient));
  if (rule.decay != 0) g = hn::Add(g, Scale(d, rule.decay, p));
  if constexpr (kFormula == Formula::kSgd) {
    p = SgdStep(d, rule, p, g);
  } else if constexpr (kFormula == Formula::kMomentum || kFormula == Formula::kAdagrad) {
    V state = hn::LoadU(d, from.state[0] + i);
    if constexpr (kFormula == Formula::kMomentum) p = MomentumStep(d, rule, p, g, state);
    if constexpr (kFormula == Formula::kAdagrad) p = AdagradStep(d, rule, p, g, state);
    hn::StoreU(state, d, to.state[0] + i);
  } else {
    V first = hn::LoadU(d, from.state[0] + i);
    V second = hn::LoadU(d, from.state[1] + i);
    if constexpr (kFormula == Formula::kAdam) p = AdamStep(d, rule, p, g, first, second);
    if constexpr (kFormula == Formula::kFtrl) p = FtrlStep(d, rule, p, g, first, second);
    hn::StoreU(first, d, to.state[0] + i);
    hn::StoreU(second, d, to.state[1] + i);
  }
  hn::StoreU(p, d, to.value + i);
}

}  // namespace sluice::params::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
