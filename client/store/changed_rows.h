#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"

namespace sluice {

// Brings a reader's dense tensors up from an earlier published version, on servers of release 1.
// Those have no deltas, and send the rows that have changed. Not thread-safe.
class ChangedRows {
 public:
  ChangedRows(const internal::ClientState& client, uint64_t since)
      : client_(client), since_(since), requests_(client) {}

  // `base` is what the reader has of the variable, in its dtype and dims.
  absl::Status Add(std::string name, const v1::Placement& placement, LoDTensor base);
  std::vector<Exchange> Requests() { return requests_.exchanges(); }
  absl::Status Take(std::span<const Answer> answers);
  // Sets the tensors in the scope, and adds their names to `delivered`.
  absl::Status Deliver(const Destination& destination,
                       internal::Completion::Versions& delivered) const;

 private:
  struct Item {
    std::string name;
    v1::Value shape;
    LoDTensor base;
    // For each part: all of it, its changed rows, or nothing if it has not changed.
    std::vector<std::optional<Variable>> parts;
  };

  static absl::StatusOr<Buffer> Patch(const Item& item, const Destination& destination);

  const internal::ClientState& client_;
  const uint64_t since_;
  std::vector<Item> items_;
  internal::ByServer requests_;
  // For each request, the items and parts that it asks for, in order.
  std::vector<std::vector<std::pair<size_t, uint32_t>>> requested_;
};

}  // namespace sluice
