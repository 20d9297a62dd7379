#pragma once

#include "proto/sluice.pb.h"

namespace sluice::planner {

// Decides where each partition's primary and backup are to be, so that no running member has more
// than one of either beyond another, and as little as possible moves. It sets the copies' goals,
// and adds those that are missing. It takes no copy away, and changes nothing when run again.
void AssignCopies(v1::ClusterMap& map);

}  // namespace sluice::planner
