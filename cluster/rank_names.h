#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/status.h"

namespace sluice {

// Returns text such as "rank 2" or "rank 1, rank 3". After eight ranks it ends with "and 40 more".
inline std::string NameRanks(const std::vector<int>& ranks) {
  const size_t shown = std::min<size_t>(ranks.size(), 8);
  std::string text;
  for (size_t i = 0; i < shown; ++i) text += Cat(i == 0 ? "" : ", ", "rank ", ranks[i]);
  return shown == ranks.size() ? text : Cat(text, " and ", ranks.size() - shown, " more");
}

}  // namespace sluice
