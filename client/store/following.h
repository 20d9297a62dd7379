#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/store/tensor_downloads.h"

namespace sluice {

// What a reader wants of a published version.
struct Selection {
  // The begin and the end in each of a tensor's first dimensions. As in Python, a negative one
  // counts from the end, and one beyond the end means the end.
  using Ranges = std::vector<std::pair<int64_t, int64_t>>;

  std::map<std::string, Ranges> names;
  // Whether it also wants the variables that `names` leaves out. If not, each of those must exist.
  bool all = true;
  // If set, gives the name by which the reader knows a variable.
  std::function<std::string(const std::string&)> rename;
};

// Client::Follow, for a selection. `into` must hold the same selection of version `have`.
Pending StartFollow(internal::ClientState& client, const std::string& scope, uint64_t have,
                    const Scope& into, Selection selection, const GetOptions& options);

struct FetchedVersion {
  HeldVersion version;
  std::shared_ptr<const TensorDownloads> downloads;
};

// Fetches what brings a reader from `held` to a newer version, and leaves it to the reader to apply
// that. Tensors in `lacking` come as values. Those are in host memory, and `options.place` says
// where the deltas will be applied.
Pending StartFetchingVersion(internal::ClientState& client, const std::string& scope,
                             const HeldVersion& held, std::set<std::string> lacking,
                             Selection selection, const GetOptions& options,
                             std::shared_ptr<FetchedVersion> result);

}  // namespace sluice
