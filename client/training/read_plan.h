#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/call/destination.h"
#include "client/training/row_routing.h"

namespace sluice {

// How one result of a training call is asked for, and made of the servers' answers.
class ReadPlan {
 public:
  // What one server is asked.
  struct Question {
    int server = 0;
    v1::Train::Form form = v1::Train::PLAIN;
    // None for a pull.
    std::vector<LoDTensor> values;
    // Where each value of the answer goes: into that very memory, or into new memory of that place.
    std::vector<std::variant<Buffer, Place>> slots;
  };
  // The answer to one question.
  struct Reply {
    std::span<const NamedVariable> values;
    const v1::Response* response;
  };
  using Answers = std::span<const Reply>;

  ReadPlan(std::string parameter, std::string output, LoDTensor result)
      : parameter_(std::move(parameter)), output_(std::move(output)), result_(std::move(result)) {}
  ReadPlan(const ReadPlan&) = delete;
  ReadPlan& operator=(const ReadPlan&) = delete;
  virtual ~ReadPlan() = default;

  const std::string& parameter() const { return parameter_; }
  const std::string& output() const { return output_; }
  const LoDTensor& result() const { return result_; }

  virtual std::vector<Question> Questions() const = 0;
  // About how many bytes Deliver writes.
  virtual uint64_t work() const = 0;
  // Fills the result. `pool` may be null.
  virtual absl::Status Deliver(Answers answers, ThreadPool* pool) = 0;
  // Waits for what Deliver has left to a GPU, which reads the answers until then.
  virtual absl::Status AwaitDelivery() { return absl::OkStatus(); }

 private:
  const std::string parameter_;
  const std::string output_;
  const LoDTensor result_;
};

using ReadPlanPtr = std::shared_ptr<ReadPlan>;

// These require that the client knows the layout, and that no kernel still writes to the ids.

absl::StatusOr<ReadPlanPtr> PlanPull(internal::ClientState& client, const std::string& name,
                                     const Destination& destination);
absl::StatusOr<ReadPlanPtr> PlanLookup(internal::ClientState& client, const RowLookup& lookup,
                                       const Destination& destination);
// The result has the sum of each bag. Each server sums its own ids, and the client adds those sums
// in the order of the servers.
absl::StatusOr<ReadPlanPtr> PlanPooledLookup(internal::ClientState& client, const RowLookup& lookup,
                                             const Bags& bags, const Destination& destination);

}  // namespace sluice
