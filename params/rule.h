#pragma once

// nvcc compiles this file as C++17, so it includes nothing else of the project.
namespace sluice::params {

enum class Formula { kSgd, kMomentum, kAdagrad, kRowAdagrad, kAdam, kFtrl };

// An optimizer at one step, as the numbers that the kernels need.
struct Rule {
  // FTRL divides by the rate. At 0 it must not run, and so stands still as the others do.
  bool halted() const { return formula == Formula::kFtrl && lr == 0; }
#if __cplusplus >= 202002L
  bool operator==(const Rule&) const = default;
#endif

  Formula formula = Formula::kSgd;
  // Adam's includes the bias corrections.
  float lr = 0;
  // Adds this much of the weight to the gradient.
  float decay = 0;
  // Multiplies the weight.
  float shrink = 1;
  float momentum = 0;
  bool nesterov = false;
  float eps = 0;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float l1 = 0;
  float twice_l2 = 0;
  float power = 0;
};

}  // namespace sluice::params
