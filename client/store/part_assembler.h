#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"

namespace sluice {

// Fetches the parts of variables from their servers, and puts each variable together. A part is a
// range of rows of a split variable, and is received straight into its place in the whole tensor. A
// table is fetched as one piece from each server, which holds the rows of that server's shards.
class PartAssembler : public std::enable_shared_from_this<PartAssembler> {
 public:
  // With `since`, a dense variable that the destination's scope already has is brought up from that
  // published version by fetching only what changed.
  PartAssembler(const internal::ClientState& client, Destination destination, uint64_t since)
      : client_(client), destination_(std::move(destination)), since_(since) {}

  absl::Status Add(std::string name, const v1::Placement& placement);

  std::vector<Exchange> Requests();
  // Takes the answers to Requests(). Returns the oldest and the newest synchronous step from which
  // the servers read parameters. The variables are whole only if the two are equal.
  absl::StatusOr<std::pair<uint64_t, uint64_t>> Take(std::vector<Answer>& answers);
  // Sets the variables in the scope.
  absl::Status Deliver(internal::Completion::Versions& versions);

 private:
  struct Item {
    std::string name;
    v1::Placement placement;
    // The memory that the parts are received into. Unused for a table, and when there is a base.
    Buffer whole;
    // The reader's earlier version, if only the changes since then are fetched.
    std::optional<LoDTensor> base;
    // What each server sent. An entry is empty if that part has not changed since the base.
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
  // For each request, the parts that it asks for, in order.
  std::vector<std::vector<RequestedPart>> requested_;
};

}  // namespace sluice
