#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"

namespace sluice {

// Fetches the parts of variables from their servers, and puts each variable together. Parts land
// straight in the whole tensor.
class PartAssembler : public std::enable_shared_from_this<PartAssembler> {
 public:
  // With `since`, a dense variable that the destination's scope already has is brought up from that
  // published version by fetching only what changed.
  PartAssembler(const internal::ClientState& client, Destination destination, uint64_t since)
      : client_(client), destination_(std::move(destination)), since_(since) {}

  absl::Status Add(std::string name, const v1::Placement& placement);

  std::vector<Exchange> Requests();
  // Takes the answers to Requests(). Returns false if a synchronous step came between the servers'
  // reads of a parameter.
  absl::StatusOr<bool> Take(std::vector<Answer>& answers);
  // Sets the variables in the scope.
  absl::Status Deliver(internal::Completion::Versions& versions);

 private:
  struct Item {
    std::string name;
    v1::Placement placement;
    // Where the parts land. Unused for a table, and when there is a base.
    Buffer whole;
    std::optional<LoDTensor> base;
    // Empty where nothing changed.
    std::vector<std::optional<Variable>> parts;
  };
  struct RequestedPart {
    size_t item;
    uint32_t part;
  };

  static Buffer RangeOfPart(const Item& item, const Buffer& whole, uint32_t part);
  absl::StatusOr<Variable> Join(Item& item) const;
  absl::StatusOr<Variable> JoinTable(const Item& item) const;
  absl::StatusOr<Buffer> Patch(const Item& item) const;

  const internal::ClientState& client_;
  const Destination destination_;
  const uint64_t since_;
  std::vector<Item> items_;
  std::vector<std::vector<RequestedPart>> requested_;  // For each request.
};

}  // namespace sluice
