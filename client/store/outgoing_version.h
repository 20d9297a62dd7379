#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "core/tensor/changes.h"
#include "transport/messages/published.h"

namespace sluice {

// A variable that one writer publishes, or its slice of one.
struct PublishedValue {
  struct Position {
    bool operator==(const Position&) const = default;

    Dims offsets;
    Dims whole;
  };

  NamedVariable variable;
  // Where a tensor lies in the whole variable, unless it is all of that.
  std::optional<Position> position;
  // The writer's own copy of what the tensor was in its last version, in the same place.
  std::optional<LoDTensor> previous;
};

// One writer's values for a version, cut into the pieces that go to each server.
class OutgoingVersion {
 public:
  // A writer that is not `alone` may have slices. Values that are the same memory become one
  // variable with several names, if the servers can have those.
  static absl::StatusOr<OutgoingVersion> Cut(const internal::ClientState& client,
                                             const std::vector<PublishedValue>& values, bool alone);

  // Compares with the `previous` copies, which are of the upload `base`, and brings them up to
  // date.
  absl::Status FindChanges(uint64_t base, const DeltaWorkers& workers);

  // One for each variable of which the writer has any.
  const std::vector<v1::Join::Offer>& offers() const { return offers_; }
  // Leaves out the pieces of that offer.
  void Skip(size_t offer);
  // Those of the variables that have pieces here, of which the next version can have deltas.
  std::vector<std::string> NamesOfTensors() const;

  // A piece travels as a delta if it has one, against the stage's base.
  std::vector<Exchange> Stage(const internal::ClientState& client, const v1::Stage& stage) const;

 private:
  struct Piece {
    size_t offer;
    int server;
    Variable value;
    // For a tensor with elements: the server's part, and what the value covers of it.
    v1::Stage::Piece within;
    Buffer previous;
    std::optional<CheckedDelta> change;
  };

  void CutTensor(const ShardMap& map, const PublishedValue& value, const Box& box);

  std::vector<v1::Join::Offer> offers_;
  std::vector<bool> skipped_;
  std::vector<Piece> pieces_;
  bool takes_deltas_ = false;
  uint64_t base_ = 0;
};

}  // namespace sluice
