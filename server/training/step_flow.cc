#include "server/training/step_flow.h"

#include <algorithm>
#include <utility>

#include "params/dense.h"

namespace sluice {
namespace {

// A block is stepped in spans of this many elements.
constexpr int64_t kSpanElements = 1 << 15;
// A shadow leaves this part of the server's limit free, for what cannot do without memory.
constexpr uint64_t kPartOfLimitToSpare = 8;

}  // namespace

std::shared_ptr<StepFlow> StepFlow::Start(const std::map<int, StreamedPush>& pushes,
                                          Variables& variables, const MemoryBudget& budget) {
  // A shadow takes only memory that is free, and evicts nobody.
  const MemoryBudget::Spending spending({.yields = true});
  auto flow = std::make_shared<StepFlow>();
  std::map<std::string_view, std::vector<const ArrivingPush::Part*>> by_name;
  int64_t samples = 0;
  for (const auto& [rank, push] : pushes) {
    samples += push.samples;
    for (const ArrivingPush::Part& part : push.gradients) by_name[part.name].push_back(&part);
  }
  // In the order of a payload, so that the answers' chunks fill one after another.
  std::map<std::string_view, size_t> block_of;
  for (const ArrivingPush::Part& part : pushes.begin()->second.gradients) {
    const auto& copies = by_name[part.name];
    const auto pulls_it = [&](const auto& entry) { return entry.second.pulls.contains(part.name); };
    if (copies.size() != pushes.size() || std::ranges::none_of(pushes, pulls_it)) continue;
    std::vector<Gradient> gradients;
    gradients.reserve(pushes.size());
    for (const auto& [rank, push] : pushes)
      gradients.push_back(
          {copies[gradients.size()]->elements, WeightOfShare(push.samples, samples)});
    if (flow->AddBlock(variables.FindParameter(part.name).value_or(nullptr), gradients, budget))
      block_of[part.name] = flow->blocks_.size() - 1;
  }
  if (block_of.empty()) return nullptr;
  for (const auto& [rank, push] : pushes) {
    Source& source = flow->sources_[rank];
    for (const ArrivingPush::Part& part : push.gradients) {
      if (!block_of.contains(part.name)) continue;
      source.parts.push_back(part);
      source.blocks.push_back(block_of[part.name]);
    }
    flow->BeginAnswer(push);
  }
  for (const auto& [rank, push] : pushes) {
    for (const auto& [offset, size] : push.arrived) flow->Count(rank, offset, size);
  }
  return flow;
}

bool StepFlow::AddBlock(const ParameterPtr& parameter, const std::vector<Gradient>& gradients,
                        const MemoryBudget& budget) {
  const std::shared_ptr<DenseBlock> dense = parameter != nullptr ? parameter->dense() : nullptr;
  if (dense == nullptr || budget.free() < dense->bytes() + budget.limit() / kPartOfLimitToSpare)
    return false;
  const DenseSnapshot from = dense->Snapshot();
  if (!DenseShadow::Suits(from, gradients)) return false;
  auto shadow = DenseShadow::Create(from, gradients, budget);
  if (!shadow.ok()) return false;
  const int64_t elements = from.value.numel();
  std::vector<std::atomic<int64_t>> missing((elements - 1) / kSpanElements + 1);
  for (int64_t span = 0; span < std::ssize(missing); ++span)
    missing[span] =
        std::min(kSpanElements, elements - span * kSpanElements) * std::ssize(gradients);
  blocks_.push_back({parameter, *std::move(shadow), std::move(missing)});
  return true;
}

void StepFlow::BeginAnswer(const StreamedPush& push) {
  std::vector<EarlyAnswer::Value> values;
  std::vector<Block*> pulled;
  for (Block& block : blocks_) {
    const auto pull = push.pulls.find(block.parameter->name());
    if (pull == push.pulls.end()) continue;
    values.push_back({pull->second, {pull->first, block.shadow->results()[0]}});
    pulled.push_back(&block);
  }
  const std::shared_ptr<EarlyAnswer> answer =
      values.empty() ? nullptr : push.begin_answer(std::move(values));
  if (answer == nullptr) return;
  answers_.push_back(answer);
  for (size_t i = 0; i < pulled.size(); ++i) pulled[i]->readers.emplace_back(answer.get(), i);
}

void StepFlow::OnArrived(int rank, uint64_t offset, uint64_t size) {
  if (Count(rank, offset, size)) Flush();
}

bool StepFlow::Count(int rank, uint64_t offset, uint64_t size) {
  const Source& source = sources_.at(rank);
  bool released = false;
  ForEachPartIn(source.parts, offset, size, [&](size_t index, uint64_t from, uint64_t to) {
    const LoDTensor& gradient = source.parts[index].elements;
    Block& block = blocks_[source.blocks[index]];
    const auto end = static_cast<int64_t>(to / SizeOf(gradient.dtype()));
    for (auto at = static_cast<int64_t>(from / SizeOf(gradient.dtype())); at < end;) {
      const int64_t first = at / kSpanElements * kSpanElements;
      const int64_t last = std::min(first + kSpanElements, gradient.numel());
      const int64_t count = std::min(last, end) - at;
      at += count;
      if ((block.missing[first / kSpanElements] -= count) != 0) continue;
      block.shadow->Step(first, last);
      for (const auto& [answer, which] : block.readers)
        answer->Release(which, first * sizeof(float), (last - first) * sizeof(float));
      released = true;
    }
  });
  return released;
}

void StepFlow::Abandon() {
  for (const std::shared_ptr<EarlyAnswer>& answer : answers_) answer->Abandon();
}

void StepFlow::Flush() {
  for (const std::shared_ptr<EarlyAnswer>& answer : answers_) answer->Flush();
}

Applier::Shadows StepFlow::shadows() const {
  Applier::Shadows all;
  for (const Block& block : blocks_) all[block.parameter] = block.shadow;
  return all;
}

}  // namespace sluice
