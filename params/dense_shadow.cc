#include "params/dense_shadow.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "params/sum.h"

namespace sluice {
namespace {

params::Rule NextRuleOf(const DenseSnapshot& from) {
  return params::RuleFor(from.optimizer, from.steps + 1 - from.optimizer_start);
}

const std::byte* AddressOfTensor(const LoDTensor& tensor) { return tensor.buffer().data(); }

}  // namespace

bool DenseShadow::Suits(const DenseSnapshot& from, std::span<const Gradient> gradients) {
  const auto fits = [&](const Gradient& gradient) {
    const auto* dense = std::get_if<LoDTensor>(&gradient.value);
    return dense != nullptr && dense->dims() == from.value.dims() &&
           params::IsTrainingFloat(dense->dtype());
  };
  const params::Rule rule = NextRuleOf(from);
  return !rule.halted() && rule.formula != params::Formula::kRowAdagrad && !gradients.empty() &&
         std::ranges::all_of(gradients, fits);
}

DenseShadow::DenseShadow(const DenseSnapshot& from, std::vector<Gradient> gradients)
    : rule_(NextRuleOf(from)), sources_(params::TensorsOf(from)), gradients_(std::move(gradients)) {
  for (const Gradient& gradient : gradients_) terms_.push_back(params::TermOf(gradient));
}

absl::StatusOr<std::shared_ptr<DenseShadow>> DenseShadow::Create(const DenseSnapshot& from,
                                                                 std::vector<Gradient> gradients,
                                                                 const MemoryBudget& budget) {
  std::shared_ptr<DenseShadow> shadow(new DenseShadow(from, std::move(gradients)));
  for (const LoDTensor& source : shadow->sources_) {
    ASSIGN_OR_RETURN(shadow->results_.emplace_back(),
                     params::AllocateIn(budget, DType::kFloat32, source.dims()));
  }
  return shadow;
}

void DenseShadow::Step(int64_t begin, int64_t end) {
  params::StepElements(rule_, terms_, begin, end, params::ArraysOf(sources_),
                       params::ArraysOf(results_));
  stepped_ += end - begin;
}

bool DenseShadow::Matches(const DenseSnapshot& from, std::span<const Gradient> gradients) const {
  const auto same_term = [](const params::Term& own, const params::Term& other) {
    return own.data == other.data && own.weight == other.weight;
  };
  return stepped_ == sources_[0].numel() && Suits(from, gradients) && rule_ == NextRuleOf(from) &&
         std::ranges::equal(sources_, params::TensorsOf(from), {}, AddressOfTensor,
                            AddressOfTensor) &&
         std::ranges::equal(terms_, gradients, same_term, {}, params::TermOf);
}

}  // namespace sluice
