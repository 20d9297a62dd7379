#include "client/training/step_plan.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"

namespace sluice {

absl::Status StepPlan::AddGradients(Step& step) {
  const std::vector<NamedVariable> plain = std::exchange(step.gradients, {});
  const std::vector<BagGradient> pooled = std::exchange(step.bag_gradients, {});
  uint64_t work = 0;
  for (const NamedVariable& gradient : plain) work += WorkOfCutting(client_, gradient.value);
  for (const BagGradient& gradient : pooled) work += gradient.ids.buffer().size();
  struct Cut {
    internal::ClientState::Layout layout;
    std::vector<GradientPart> parts;
  };
  std::vector<Cut> cuts(plain.size() + pooled.size());
  RETURN_IF_ERROR(RunTasks(client_.PoolFor(work), std::ssize(cuts), [&](size_t i) {
    const BagGradient* bags = i < plain.size() ? nullptr : &pooled[i - plain.size()];
    const std::string& name = bags != nullptr ? bags->name : plain[i].name;
    const v1::Placement& layout = *(cuts[i].layout = client_.FindLayout(name));
    auto parts = bags != nullptr ? CutGradient(client_, layout, *bags)
                                 : CutGradient(client_, layout, plain[i].value);
    if (!parts.ok()) return Annotate(parts.status(), "push ", Quote(name));
    cuts[i].parts = *std::move(parts);
    return absl::OkStatus();
  }));
  for (Cut& cut : cuts) {
    for (GradientPart& part : cut.parts) AddGradientPart(*cut.layout, std::move(part));
  }
  return absl::OkStatus();
}

void StepPlan::AddGradientPart(const v1::Placement& layout, GradientPart part) {
  const std::string& name = layout.shape().name();
  Exchange& exchange = requests_[part.server];
  if (client_.servers() > 1) costs_[part.server].Add(layout, part.value);
  costs_[part.server].may_be_refused |= part.bags || part.unchecked;
  if (part.bags) {
    for (const LoDTensor& value :
         {part.bags->ids, part.bags->bags.offsets, part.bags->bags.weights}) {
      exchange.values.push_back({name, value});
    }
  }
  exchange.values.push_back({name, std::move(part.value)});
  v1::Train& train = *exchange.request.mutable_train();
  train.add_forms(part.bags ? v1::Train::BAGS : v1::Train::PLAIN);
  train.set_gradients(train.forms_size());
}

absl::Status StepPlan::AddReads(const Step& step) {
  const Destination destination = step.destination();
  reads_.reserve(step.reads.parameters.size() + step.reads.rows.size());
  for (const std::string& name : step.reads.parameters) {
    absl::StatusOr<ReadPlanPtr> plan = PlanPull(client_, name, destination);
    if (!plan.ok()) return Annotate(plan.status(), "pull ", Quote(name));
    AddRead(*std::move(plan));
  }
  const std::vector<RowLookup>& lookups = step.reads.rows;
  uint64_t work = 0;
  for (const RowLookup& lookup : lookups) work += lookup.ids.numel() * kBytesPerRoutedId;
  std::vector<ReadPlanPtr> plans(lookups.size());
  RETURN_IF_ERROR(RunTasks(client_.PoolFor(work), std::ssize(plans), [&](size_t i) {
    const auto bags = step.bags.find(i);
    auto plan = bags != step.bags.end()
                    ? PlanPooledLookup(client_, lookups[i], bags->second, destination)
                    : PlanLookup(client_, lookups[i], destination);
    if (plan.ok() && step.leaves_early != nullptr)
      plan = EarlyLookup::Create(*plan, client_.options.wire_dtype);
    if (!plan.ok()) return Annotate(plan.status(), "look up ", Quote(lookups[i].table));
    plans[i] = *std::move(plan);
    return absl::OkStatus();
  }));
  for (ReadPlanPtr& plan : plans) AddRead(std::move(plan));
  for (const EarlyLookupPtr& plan : step.completes_early) AddRead(plan);
  return absl::OkStatus();
}

void StepPlan::AddRead(ReadPlanPtr plan) {
  Read& read = reads_.emplace_back(Read{std::move(plan)});
  const std::string& name = read.plan->parameter();
  for (ReadPlan::Question& question : read.plan->Questions()) {
    Exchange& exchange = requests_[question.server];
    v1::Train& train = *exchange.request.mutable_train();
    question.values.empty() ? train.add_pull(name) : train.add_forms(question.form);
    for (LoDTensor& value : question.values) exchange.values.push_back({name, std::move(value)});
    auto& slots = slots_[question.server];
    read.answers.push_back(
        {requests_.IndexOf(question.server), slots.size(), question.slots.size()});
    std::ranges::move(question.slots, std::back_inserter(slots));
  }
}

std::vector<Buffer> StepPlan::Destinations() const {
  std::vector<Buffer> all;
  for (const auto& slots : slots_) {
    for (const auto& slot : slots) {
      if (const auto* memory = std::get_if<Buffer>(&slot)) all.push_back(*memory);
    }
  }
  return all;
}

std::vector<Exchange> StepPlan::Requests(const v1::Train& settings) {
  for (int server = 0; server < client_.servers() && settings.end_step(); ++server) {
    requests_.IndexOf(server);
  }
  for (Exchange& exchange : requests_.exchanges()) {
    v1::Train& train = *exchange.request.mutable_train();
    train.MergeFrom(settings);
    if (std::ranges::count(train.forms(), v1::Train::PLAIN) == train.forms_size())
      train.clear_forms();
    expected_.push_back(slots_[exchange.server].size());
    exchange.memory_for = [slots = std::move(slots_[exchange.server])](
                              const v1::Value&, int index, size_t size) -> absl::StatusOr<Buffer> {
      if (index < slots.size()) {
        if (const auto* place = std::get_if<Place>(&slots[index]))
          return Buffer::Allocate(size, *place);
        if (const auto& memory = std::get<Buffer>(slots[index]); memory.size() == size)
          return memory;
      }
      return DataLoss(
          "the server's parameter has another shape than this client knew, so it was dropped and "
          "declared again; repeat the call");
    };
  }
  return std::move(requests_.exchanges());
}

absl::Status StepPlan::Deliver(const std::vector<Answer>& answers, const Step& step,
                               internal::Completion::Versions& versions) {
  for (size_t i = 0; i < answers.size(); ++i) {
    const Answer& answer = answers[i];
    if (answer.values.size() != expected_[i] || answer.response.versions_size() != expected_[i]) {
      return DataLoss("a server answered with ", answer.values.size(), " values, not ",
                      expected_[i]);
    }
    for (int k = 0; k < answer.values.size(); ++k) {
      versions.emplace_back(answer.values[k].name, answer.response.versions(k));
    }
  }
  const std::vector<Read> reads = std::exchange(reads_, {});
  uint64_t work = 0;
  for (const Read& read : reads) work += read.plan->work();
  ThreadPool* const pool = client_.PoolFor(work);
  absl::Status delivered = RunTasks(pool, std::ssize(reads), [&](int64_t i) {
    absl::InlinedVector<ReadPlan::Reply, 4> values;
    for (const auto [exchange, first, count] : reads[i].answers) {
      const Answer& answer = answers[exchange];
      values.push_back({std::span(answer.values).subspan(first, count), &answer.response});
    }
    const absl::Status status = reads[i].plan->Deliver(values, pool);
    return status.ok() ? status : Annotate(status, "read ", Quote(reads[i].plan->parameter()));
  });
  for (const Read& read : reads) delivered.Update(read.plan->AwaitDelivery());
  RETURN_IF_ERROR(delivered);
  for (const Read& read : reads) {
    if (step.leaves_early != nullptr) {
      step.leaves_early->push_back(std::static_pointer_cast<EarlyLookup>(read.plan));
    } else {
      step.into.Set(read.plan->output(), read.plan->result());
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice
