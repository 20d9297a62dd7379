// The optimizers' arithmetic, written once for the servers' SIMD kernels and for the executor's CPU
// and GPU kernels. It is C++17, because nvcc compiles it.
//
// Include it inside a namespace that has params::Rule as Rule, the macro SLUICE_FORMULA for what
// goes before each function, and these operations on a vector or a float V with a tag D: Set, Zero,
// Add, Sub, Mul, Div and Sqrt. FTRL also needs Power, Abs, CopySign, Gt, And and IfThenElseZero.
//
// Each step takes a weight `p` and its gradient `g`, updates the state that it gets by reference,
// and returns the new weight. The order of the operations fixes the bits of every trained model.

template <class D, class V>
SLUICE_FORMULA V Scale(D d, float factor, V x) {
  return Mul(Set(d, factor), x);
}

// lr * x / (root + eps)
template <class D, class V>
SLUICE_FORMULA V AdaptiveChange(D d, const Rule& rule, V x, V root) {
  return Div(Scale(d, rule.lr, x), Add(root, Set(d, rule.eps)));
}

// Moves an exponential average towards `x` by `rate` of the distance.
template <class D, class V>
SLUICE_FORMULA V MoveTowards(D d, V average, V x, float rate) {
  return Add(average, Scale(d, rate, Sub(x, average)));
}

template <class D, class V>
SLUICE_FORMULA V SgdStep(D d, const Rule& rule, V p, V g) {
  return Sub(p, Scale(d, rule.lr, g));
}

template <class D, class V>
SLUICE_FORMULA V MomentumStep(D d, const Rule& rule, V p, V g, V& velocity) {
  velocity = Add(Scale(d, rule.momentum, velocity), g);
  return SgdStep(d, rule, p, rule.nesterov ? Add(g, Scale(d, rule.momentum, velocity)) : velocity);
}

template <class D, class V>
SLUICE_FORMULA V AdagradStep(D d, const Rule& rule, V p, V g, V& squares) {
  squares = Add(squares, Mul(g, g));
  return Sub(p, AdaptiveChange(d, rule, g, Sqrt(squares)));
}

// The rule has the second moment's bias correction folded into lr and eps.
template <class D, class V>
SLUICE_FORMULA V AdamStep(D d, const Rule& rule, V p, V g, V& m, V& v) {
  m = MoveTowards(d, m, g, rule.one_minus_beta1);
  v = Add(Scale(d, rule.beta2, v), Mul(Scale(d, rule.one_minus_beta2, g), g));
  return Sub(Scale(d, rule.shrink, p), AdaptiveChange(d, rule, m, Sqrt(v)));
}

// Adam as the executor runs it, with the second moment's bias correction as a factor of its own. It
// equals AdamStep only up to rounding, and the weights_digest of a job depends on which one it ran.
template <class D, class V>
SLUICE_FORMULA V UnfoldedAdamStep(D d, const Rule& rule, float correction, V p, V g, V& m, V& v) {
  m = MoveTowards(d, m, g, rule.one_minus_beta1);
  v = MoveTowards(d, v, Mul(g, g), rule.one_minus_beta2);
  return Sub(p, AdaptiveChange(d, rule, m, Scale(d, correction, Sqrt(v))));
}

template <class D, class V>
SLUICE_FORMULA V FtrlStep(D d, const Rule& rule, V p, V g, V& squares, V& z) {
  const V old_root = Power(d, squares, rule.power);
  squares = Add(squares, Mul(g, g));
  const V root = Power(d, squares, rule.power);
  const V lr = Set(d, rule.lr);
  const V sigma = Div(Sub(root, old_root), lr);
  z = Add(z, Sub(g, Mul(sigma, p)));
  const V l1 = Set(d, rule.l1);
  const V divisor = Add(Div(root, lr), Set(d, rule.twice_l2));
  // The divisor is 0 where the square of a tiny gradient underflows.
  const auto moves = And(Gt(Abs(z), l1), Gt(divisor, Zero(d)));
  return IfThenElseZero(moves, Div(Sub(CopySign(l1, z), z), divisor));
}
