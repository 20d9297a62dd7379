#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/call/exchange.h"
#include "transport/payload.h"

namespace sluice {

// A call's early answer, as Response.early describes it. Its chunks and the answer that confirms it
// may finish in either order. Not thread-safe.
class EarlyValues {
 public:
  // Fails unless `head` has one index for each value, and none twice.
  static absl::StatusOr<std::shared_ptr<EarlyValues>> Of(const v1::Response& head);

  // In the whole answer: the index of each of these values, or that of the `count` others.
  const std::vector<int>& indexes() const { return indexes_; }
  absl::StatusOr<std::vector<int>> IndexesOfOthers(int count) const;

  void set_buffer(std::shared_ptr<ReceiveBuffer> buffer) { buffer_ = std::move(buffer); }
  // Afterwards nothing writes to their destinations.
  void Close() const { buffer_->Close(); }

  // Whichever of these two comes second returns the whole answer.
  std::optional<Answer> OnValues(absl::StatusOr<std::vector<NamedVariable>> values);
  std::optional<Answer> OnConfirmed(Answer others);

 private:
  std::optional<Answer> Join();

  std::vector<int> indexes_;
  std::shared_ptr<ReceiveBuffer> buffer_;
  std::optional<absl::StatusOr<std::vector<NamedVariable>>> values_;
  std::optional<Answer> others_;
};

}  // namespace sluice
