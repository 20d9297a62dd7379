#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"

namespace sluice {

// Fails unless the client lists a server for each of a variable's `parts`.
absl::Status CheckParts(const internal::ClientState& client, const std::string& name,
                        uint32_t parts);
// For an answer to Fetch that is not what was asked for.
absl::Status BadPart();

// Fetches the parts of variables from their servers, and puts each variable together. A part is a
// range of rows of a split variable, and is received straight into its place in the whole tensor. A
// table is fetched as one piece from each server, which holds the rows of that server's shards.
class PartAssembler : public std::enable_shared_from_this<PartAssembler> {
 public:
  PartAssembler(const internal::ClientState& client, Destination destination)
      : client_(client), destination_(std::move(destination)) {}

  absl::Status Add(std::string name, const v1::Placement& placement);

  std::vector<Exchange> Requests();
  // Takes the answers to Requests(). Returns the oldest and the newest synchronous step from which
  // the servers read parameters. The variables are whole only if the two are equal.
  absl::StatusOr<std::pair<uint64_t, uint64_t>> Take(std::span<Answer> answers);
  // Sets the variables in the scope.
  absl::Status Deliver(internal::Completion::Versions& versions);

 private:
  struct Item {
    std::string name;
    v1::Placement placement;
    // The memory that the parts are received into. Unused for a table.
    Buffer whole;
    // What each server sent.
    std::vector<Variable> parts;
  };
  struct RequestedPart {
    size_t item;
    uint32_t part;
  };

  static Buffer RangeOfPart(const Item& item, uint32_t part);
  static absl::StatusOr<Variable> Join(const Item& item);
  absl::StatusOr<Variable> JoinTable(const Item& item) const;

  const internal::ClientState& client_;
  const Destination destination_;
  std::vector<Item> items_;
  // For each request, the parts that it asks for, in order.
  std::vector<std::vector<RequestedPart>> requested_;
};

}  // namespace sluice
