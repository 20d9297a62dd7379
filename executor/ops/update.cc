#include "executor/ops/update.h"

#include "core/status.h"
#include "executor/ops/device.h"
#include "params/optimizers.h"

namespace sluice::ops {

absl::StatusOr<Rule> RuleOf(const Optimizer& optimizer, int64_t step) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  if (const auto* sgd = std::get_if<Sgd>(&optimizer); sgd && *sgd == Sgd{.lr = sgd->lr}) {
    return Rule{Rule::kSgd, params::RuleFor(optimizer, step)};
  }
  if (const auto* ada = std::get_if<Adagrad>(&optimizer);
      ada && *ada == Adagrad{.lr = ada->lr, .eps = ada->eps}) {
    return Rule{Rule::kAdagrad, params::RuleFor(optimizer, step)};
  }
  if (const auto* adam = std::get_if<Adam>(&optimizer);
      adam && adam->weight_decay == 0 && !adam->fluid_epsilon) {
    // UnfoldedAdamStep takes the second moment's correction apart from the rate and epsilon.
    params::Rule numbers = params::RuleFor(optimizer, step);
    numbers.lr = narrow(adam->lr / (1 - std::pow(adam->beta1, step)));
    numbers.eps = narrow(adam->eps);
    return Rule{Rule::kAdam, numbers, narrow(1 / std::sqrt(1 - std::pow(adam->beta2, step)))};
  }
  return Unimplemented("only plain SGD, Adagrad and Adam run outside a pserver");
}

absl::StatusOr<Rule> RuleAtInput(const Optimizer& optimizer, const OpContext& context, int input) {
  ASSIGN_OR_RETURN(const LoDTensor* step,
                   InputTensor(context, input, DType::kInt64, Place::Host()));
  if (step->numel() != 1) return InvalidArgument("the step must be one number");
  return RuleOf(optimizer, step->span<int64_t>()[0]);
}

Op ZeroState(const std::string& parameter, const Optimizer& optimizer) {
  auto run = [optimizer](OpContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(const Rule rule, RuleOf(optimizer, 1));
    ASSIGN_OR_RETURN(const Matrix weights, InputMatrix(context, 0));
    ASSIGN_OR_RETURN(const Matrix state, OutputMatrix(context, 0, rule.kind, weights.size()));
    return Clear(context, state);
  };
  return {"clear state of " + parameter, {parameter}, {StateOf(parameter)}, run};
}

Op Update(const std::string& parameter, const Optimizer& optimizer, const std::string& step) {
  auto run = [optimizer](OpContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(const Rule rule, RuleAtInput(optimizer, context, 3));
    ASSIGN_OR_RETURN(const Matrix weights, InputMatrix(context, 0));
    ASSIGN_OR_RETURN(const Matrix state, InputMatrix(context, 1, rule.kind, weights.size()));
    ASSIGN_OR_RETURN(const Matrix slopes, InputMatrix(context, 2, weights.rows, weights.columns));
    return Launch(context, {1, weights.size()},
                  UpdateDense{rule, slopes.data, weights.data, state.data, weights.size()});
  };
  return {"update " + parameter,
          {parameter, StateOf(parameter), GradientOf(parameter), step},
          {parameter, StateOf(parameter)},
          run};
}

}  // namespace sluice::ops
