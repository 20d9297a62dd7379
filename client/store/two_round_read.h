#pragma once

#include <memory>
#include <set>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// Reads variables in two rounds. The first asks their home servers, which answer with the value of
// a small variable, and with the placement of a split one. The second fetches the parts. If a
// writer replaced those in between, the reader starts again. If a server has lost a part, because
// it was killed before it saved that, the reader asks the home for an earlier version.
class TwoRoundRead : public std::enable_shared_from_this<TwoRoundRead> {
 public:
  // Each of the `questions` is a Get or a Follow.
  TwoRoundRead(OperationPtr operation, std::vector<Exchange> questions)
      : operation_(std::move(operation)), questions_(std::move(questions)) {}
  virtual ~TwoRoundRead() = default;

  // Begins, or begins again.
  void Locate();

 protected:
  const OperationPtr& operation() const { return operation_; }

 private:
  // Returns the second round for these answers to the first.
  virtual absl::StatusOr<std::vector<Exchange>> Plan(std::vector<Answer> located) = 0;
  // Takes the answers to the second round, and ends the operation or begins again.
  virtual absl::Status Take(std::vector<Answer>& parts) = 0;

  absl::Status Fetch(std::vector<Answer> located);
  void OnFetchFailed(const Answer& failed, bool same_as_before);

  const OperationPtr operation_;
  const std::vector<Exchange> questions_;
  uint64_t last_uploads_ = 0;
  std::set<uint64_t> lost_;
};

}  // namespace sluice
