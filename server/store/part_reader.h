#pragma once

#include <optional>

#include "server/store/uploads.h"

namespace sluice {

// What a Fetch is answered for one staged part.
struct FetchedPart {
  // Nothing for a part that is left out.
  std::optional<Variable> value;
  uint64_t changed = 0;
  // If the value is a delta.
  uint64_t checksum = 0;
};

// NOT_FOUND means that the server does not have the part.
absl::StatusOr<FetchedPart> FetchPart(const FetchCommand& fetch, const FetchCommand::Part& wanted,
                                      const Uploads& uploads, const PartResources& resources);

}  // namespace sluice
