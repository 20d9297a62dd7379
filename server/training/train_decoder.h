#pragma once

#include <vector>

#include "server/command.h"

namespace sluice {

// DecodeCommand for a Train request, whose values are the gradients and then the lookups.
absl::StatusOr<Command> DecodeTrain(v1::Train& train, std::vector<NamedVariable> values);

}  // namespace sluice
