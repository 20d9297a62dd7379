#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/training/read_plan.h"

namespace sluice {

// A lookup that serves several calls, one after another. The first brings the rows with their
// digests, and each later one only the rows that have changed since.
class EarlyLookup final : public ReadPlan {
 public:
  using Ptr = std::shared_ptr<EarlyLookup>;

  // `plain` is what PlanLookup gave, for rows that travel as `wire`.
  static absl::StatusOr<Ptr> Create(ReadPlanPtr plain, DType wire);

  // Asks the servers whether any row at all has changed since they last answered for `lookups`.
  // Those that say no record the lookups, unless these are `read_only`, and need no further call.
  // `next` gets whether all have said so.
  static void Confirm(const OperationPtr& operation, const std::vector<Ptr>& lookups,
                      bool read_only, std::function<void(bool)> next);

  std::vector<Question> Questions() const override;
  uint64_t work() const override;
  absl::Status Deliver(Answers answers, ThreadPool* pool) override;
  absl::Status AwaitDelivery() override;

 private:
  // What one server has of the lookup.
  struct Part {
    int server = 0;
    LoDTensor ids;
    LoDTensor rows;
    LoDTensor digests;
    // These two are from its last answer.
    uint64_t stamp = 0;
    bool leaves_trace = false;
    bool confirmed = false;
  };

  EarlyLookup(ReadPlanPtr plain, std::vector<Part> parts);

  absl::Status TakeChanges(Part& part, std::span<const NamedVariable> values);

  const ReadPlanPtr plain_;
  std::vector<Part> parts_;
  bool arrived_ = false;
  // Set while a GPU copies changed rows.
  std::optional<Stream> copying_;
};

using EarlyLookupPtr = EarlyLookup::Ptr;

}  // namespace sluice
