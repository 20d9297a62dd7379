#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

// A tree of scopes is a sorted map from paths such as "job/run/w", so a scope is a range of keys.
namespace sluice {

inline constexpr size_t kMaxPathBytes = 8192;
inline constexpr size_t kMaxScopeDepth = 32;

template <typename T>
using PathMap = std::map<std::string, T, std::less<>>;

// Accepts UTF-8 text within the limits, with no control character and no empty part.
absl::Status CheckPath(std::string_view path);

// "a/b/w" gives "w".
inline std::string_view LeafOf(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Turns "a/b/w" into "a/w", and that into "w". Returns false when there is no scope left.
bool MoveToParentScope(std::string& path);

// The entry at `path`, or the nearest of the same leaf in a scope above it, or end().
template <typename Map>
auto FindInherited(Map& map, std::string_view path) {
  auto found = map.find(path);
  if (found != map.end()) return found;
  for (std::string outer(path); found == map.end() && MoveToParentScope(outer);) {
    found = map.find(outer);
  }
  return found;
}

// The entries in `scope` and below it. "" is the root.
template <typename Map>
auto ScopeRange(Map& map, std::string_view scope) {
  if (scope.empty()) return std::pair(map.begin(), map.end());
  const std::string name(scope);
  return std::pair(map.lower_bound(name + '/'), map.lower_bound(name + static_cast<char>('/' + 1)));
}

}  // namespace sluice
