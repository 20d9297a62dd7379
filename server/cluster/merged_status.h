#pragma once

#include <span>

#include "proto/sluice.pb.h"

namespace sluice {

// Adds the partitions of a server to what that has itself. Where they differ, the one that is
// furthest behind counts.
v1::ServerStatus MergeStatus(v1::ServerStatus server, std::span<const v1::ServerStatus> partitions);

}  // namespace sluice
