#pragma once

#include <string>
#include <vector>

#include "transport/messages/cluster_map.h"

namespace sluice {

// What an operator would want to read in the log of the server `self`, a sentence each.
std::vector<std::string> DescribeChanges(const v1::ClusterMap& before, const v1::ClusterMap& now,
                                         uint64_t self);

}  // namespace sluice
