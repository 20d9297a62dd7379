#pragma once

#include <vector>

#include "client/training/step.h"

namespace sluice {

// One training call, cut into a request for each server. It checks everything that a server would
// refuse, so that a bad gradient reaches none of them. The work for different parameters runs side
// by side. Requires that the client knows the layouts, and that no kernel still writes to the
// inputs.
class StepPlan {
 public:
  explicit StepPlan(internal::ClientState& client)
      : client_(client), requests_(client), costs_(client.servers()), slots_(client.servers()) {}

  // Call each once, in this order. The first takes the gradients out of `step`.
  absl::Status AddGradients(Step& step);
  absl::Status AddReads(const Step& step);
  // A push that ends a step goes to every server.
  std::vector<Exchange> Requests(const v1::Train& settings);
  // Sets the results in the step's scope.
  absl::Status Deliver(const std::vector<Answer>& answers, const Step& step,
                       internal::Completion::Versions& versions);

  // The memory that the answers will fill. Ask before Requests.
  std::vector<Buffer> Destinations() const;
  // What the gradients need on each server.
  const std::vector<PushCost>& costs() const { return costs_; }

 private:
  // Where the answer to a question is: in which exchange, and which of its values.
  struct AnswerRange {
    size_t exchange;
    size_t first;
    size_t count;
  };
  struct Read {
    ReadPlanPtr plan;
    std::vector<AnswerRange> answers;
  };

  void AddGradientPart(const v1::Placement& layout, GradientPart part);
  void AddRead(ReadPlanPtr plan);

  internal::ClientState& client_;
  internal::ByServer requests_;
  std::vector<PushCost> costs_;
  // By server, as ReadPlan::Question::slots.
  std::vector<std::vector<std::variant<Buffer, Place>>> slots_;
  // The number of values in each exchange's answer.
  std::vector<size_t> expected_;
  std::vector<Read> reads_;
};

}  // namespace sluice
