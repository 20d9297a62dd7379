// The optimizers' formulas on one vector. Highway includes this once for each instruction set.
#if defined(SLUICE_PARAMS_FORMULAS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_PARAMS_FORMULAS_INL_H_
#undef SLUICE_PARAMS_FORMULAS_INL_H_
#else
#define SLUICE_PARAMS_FORMULAS_INL_H_
#endif

#include <hwy/highway.h>

#include <cmath>

#include "params/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::params::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
HWY_INLINE hn::Vec<D> Scale(D d, float factor, hn::Vec<D> x) {
  return hn::Mul(hn::Set(d, factor), x);
}

// lr * x / (sqrt(squares) + eps)
template <class D>
HWY_INLINE hn::Vec<D> AdaptiveStep(D d, const Rule& rule, hn::Vec<D> x, hn::Vec<D> squares) {
  return hn::Div(Scale(d, rule.lr, x), hn::Add(hn::Sqrt(squares), hn::Set(d, rule.eps)));
}

template <class D>
HWY_INLINE hn::Vec<D> Power(D d, hn::Vec<D> x, float power) {
  if (power == 0.5f) return hn::Sqrt(x);
  std::array<float, 16> lanes;
  hn::StoreU(x, d, lanes.data());
  for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = std::pow(double{lanes[i]}, double{power});
  return hn::LoadU(d, lanes.data());
}

template <class D, class V>
HWY_INLINE V FtrlStep(D d, const Rule& rule, V p, V g, const Arrays& from, const Arrays& to,
                      size_t i) {
  const V before = hn::LoadU(d, from.state[0] + i);
  const V after = hn::Add(before, hn::Mul(g, g));
  const V root = Power(d, after, rule.power);
  const V lr = hn::Set(d, rule.lr);
  const V sigma = hn::Div(hn::Sub(root, Power(d, before, rule.power)), lr);
  const V z = hn::Add(hn::LoadU(d, from.state[1] + i), hn::Sub(g, hn::Mul(sigma, p)));
  hn::StoreU(after, d, to.state[0] + i);
  hn::StoreU(z, d, to.state[1] + i);
  const V l1 = hn::Set(d, rule.l1);
  const V divisor = hn::Add(hn::Div(root, lr), hn::Set(d, rule.twice_l2));
  // The divisor is 0 where the square of a tiny gradient underflows.
  const auto moves = hn::And(hn::Gt(hn::Abs(z), l1), hn::Gt(divisor, hn::Zero(d)));
  return hn::IfThenElseZero(moves, hn::Div(hn::Sub(hn::CopySign(l1, z), z), divisor));
}

template <Formula kFormula, class D, class V = hn::Vec<D>>
HWY_INLINE void StepLanes(D d, const Rule& rule, const float* gradient, float weight,
                          const Arrays& from, const Arrays& to, size_t i) {
  V p = hn::LoadU(d, from.value + i);
  V g = Scale(d, weight, hn::LoadU(d, gradient));
  if (rule.decay != 0) g = hn::Add(g, Scale(d, rule.decay, p));
  if constexpr (kFormula == Formula::kSgd) {
    p = hn::Sub(p, Scale(d, rule.lr, g));
  } else if constexpr (kFormula == Formula::kMomentum) {
    V velocity = hn::Add(Scale(d, rule.momentum, hn::LoadU(d, from.state[0] + i)), g);
    hn::StoreU(velocity, d, to.state[0] + i);
    if (rule.nesterov) velocity = hn::Add(g, Scale(d, rule.momentum, velocity));
    p = hn::Sub(p, Scale(d, rule.lr, velocity));
  } else if constexpr (kFormula == Formula::kAdagrad) {
    const V squares = hn::Add(hn::LoadU(d, from.state[0] + i), hn::Mul(g, g));
    hn::StoreU(squares, d, to.state[0] + i);
    p = hn::Sub(p, AdaptiveStep(d, rule, g, squares));
  } else if constexpr (kFormula == Formula::kAdam) {
    V m = hn::LoadU(d, from.state[0] + i);
    m = hn::Add(m, Scale(d, rule.one_minus_beta1, hn::Sub(g, m)));
    const V v = hn::Add(Scale(d, rule.beta2, hn::LoadU(d, from.state[1] + i)),
                        hn::Mul(Scale(d, rule.one_minus_beta2, g), g));
    hn::StoreU(m, d, to.state[0] + i);
    hn::StoreU(v, d, to.state[1] + i);
    p = hn::Sub(Scale(d, rule.shrink, p), AdaptiveStep(d, rule, m, v));
  } else {
    p = FtrlStep(d, rule, p, g, from, to, i);
  }
  hn::StoreU(p, d, to.value + i);
}

}  // namespace sluice::params::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
