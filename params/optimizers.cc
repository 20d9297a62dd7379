#include "params/optimizers.h"

#include <cmath>
#include <limits>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "params/gradient.h"

namespace sluice {
namespace params {
namespace {

Rule RuleOf(const Sgd& sgd, uint64_t) {
  Rule rule{sgd.momentum == 0 ? Formula::kSgd : Formula::kMomentum};
  rule.lr = sgd.lr;
  rule.decay = sgd.weight_decay;
  rule.momentum = sgd.momentum;
  rule.nesterov = sgd.nesterov;
  return rule;
}

Rule RuleOf(const Adagrad& adagrad, uint64_t) {
  Rule rule{adagrad.row_wise ? Formula::kRowAdagrad : Formula::kAdagrad};
  rule.lr = adagrad.lr;
  rule.eps = adagrad.eps;
  return rule;
}

// By squaring, since std::pow's last bit depends on the C library.
double IntegerPower(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

// Moving the second moment's correction into lr and eps leaves the kernel one division.
Rule RuleOf(const Adam& adam, uint64_t step) {
  const double root = std::sqrt(1 - IntegerPower(adam.beta2, step));
  Rule rule{Formula::kAdam};
  rule.lr = adam.lr * root / (1 - IntegerPower(adam.beta1, step));
  rule.eps = adam.fluid_epsilon ? adam.eps : adam.eps * root;
  rule.decay = adam.weight_decay;
  rule.one_minus_beta1 = 1 - adam.beta1;
  rule.beta2 = adam.beta2;
  rule.one_minus_beta2 = 1 - adam.beta2;
  return rule;
}

Rule RuleOf(const AdamW& adam, uint64_t step) {
  Rule rule = RuleOf(Adam{adam.lr, adam.beta1, adam.beta2, adam.eps}, step);
  rule.shrink = 1 - adam.lr * adam.weight_decay;
  return rule;
}

Rule RuleOf(const Ftrl& ftrl, uint64_t) {
  Rule rule{Formula::kFtrl};
  rule.lr = ftrl.lr;
  rule.l1 = ftrl.l1;
  rule.twice_l2 = 2 * ftrl.l2;
  rule.power = -ftrl.lr_power;
  return rule;
}

struct Range {
  double least;
  double most;
  std::string_view text;
};

constexpr double kLargestFloat = std::numeric_limits<float>::max();
constexpr Range kNotNegative{0, kLargestFloat, "finite and not negative"};
constexpr Range kEpsilon{1e-30, kLargestFloat, "finite and at least 1e-30"};
constexpr Range kFraction{0, 1 - 1e-9, "at least 0 and below 1"};
constexpr Range kExponent{-1, 0, "from -1 to 0"};

struct Setting {
  std::string_view name;
  double value;
  Range range = kNotNegative;
};

struct Settings {
  std::string_view optimizer;
  std::vector<Setting> numbers;
  // The switch that is on, if any.
  std::string_view flag;
};

Settings SettingsOf(const Sgd& sgd) {
  return {"sgd",
          {{"lr", sgd.lr}, {"momentum", sgd.momentum}, {"weight_decay", sgd.weight_decay}},
          sgd.nesterov ? "nesterov" : ""};
}

Settings SettingsOf(const Adagrad& adagrad) {
  return {"adagrad",
          {{"lr", adagrad.lr},
           {"eps", adagrad.eps, kEpsilon},
           {"initial_accumulator", adagrad.initial_accumulator}},
          adagrad.row_wise ? "row_wise" : ""};
}

Settings SettingsOf(const Adam& adam) {
  return {"adam",
          {{"lr", adam.lr},
           {"beta1", adam.beta1, kFraction},
           {"beta2", adam.beta2, kFraction},
           {"eps", adam.eps, kEpsilon},
           {"weight_decay", adam.weight_decay}},
          adam.fluid_epsilon ? "fluid_epsilon" : ""};
}

Settings SettingsOf(const AdamW& adam) {
  Settings settings =
      SettingsOf(Adam{adam.lr, adam.beta1, adam.beta2, adam.eps, adam.weight_decay});
  settings.optimizer = "adamw";
  return settings;
}

Settings SettingsOf(const Ftrl& ftrl) {
  return {
      "ftrl",
      {{"lr", ftrl.lr}, {"l1", ftrl.l1}, {"l2", ftrl.l2}, {"lr_power", ftrl.lr_power, kExponent}}};
}

Settings ListSettings(const Optimizer& optimizer) {
  return std::visit([](const auto& chosen) { return SettingsOf(chosen); }, optimizer);
}

}  // namespace

Rule RuleFor(const Optimizer& optimizer, uint64_t step) {
  return std::visit([step](const auto& chosen) { return RuleOf(chosen, step); }, optimizer);
}

StateLayout LayoutFor(const Optimizer& optimizer, int64_t row_width) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) return {sgd->momentum != 0, row_width};
  if (const auto* adagrad = std::get_if<Adagrad>(&optimizer)) {
    return {1, adagrad->row_wise ? 1 : row_width, static_cast<float>(adagrad->initial_accumulator)};
  }
  return {2, row_width};
}

bool KeepsState(const Optimizer& before, const Optimizer& after) {
  constexpr int64_t kAnyWidth = 2;
  const StateLayout had = LayoutFor(before, kAnyWidth);
  const StateLayout needs = LayoutFor(after, kAnyWidth);
  return before.index() == after.index() && had.arrays == needs.arrays && had.width == needs.width;
}

void SetRate(Optimizer& optimizer, double lr) {
  std::visit([lr](auto& chosen) { chosen.lr = lr; }, optimizer);
}

}  // namespace params

absl::Status CheckOptimizer(const Optimizer& optimizer) {
  const params::Settings settings = params::ListSettings(optimizer);
  for (const auto& [name, value, range] : settings.numbers) {
    if (value >= range.least && value <= range.most) continue;
    return InvalidArgument(settings.optimizer, ": ", name, " is ", value, " but must be ",
                           range.text);
  }
  if (const auto* sgd = std::get_if<Sgd>(&optimizer); sgd && sgd->nesterov && sgd->momentum == 0) {
    return InvalidArgument("sgd: nesterov needs a momentum above 0");
  }
  return absl::OkStatus();
}

std::string Describe(const Optimizer& optimizer) {
  const params::Settings settings = params::ListSettings(optimizer);
  std::string list;
  for (const params::Setting& setting : settings.numbers) {
    list += Cat(list.empty() ? "" : ", ", setting.name, "=", setting.value);
  }
  return Cat(settings.optimizer, "(", list, settings.flag.empty() ? "" : ", ", settings.flag, ")");
}

}  // namespace sluice
