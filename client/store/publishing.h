#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/store/outgoing_version.h"

namespace sluice {

struct VersionToPublish {
  std::string scope;
  std::vector<PublishedValue> values;
  // The upload of the version of which the values have `previous` copies, or 0.
  uint64_t base = 0;
  // Set if several writers publish the version together. Each makes this call.
  std::optional<v1::Writer> writer;
  PutOptions options;
};

// Client::Publish, with slices and deltas. It first finds the changes, on the calling thread, and
// brings the `previous` copies up to date. DATA_LOSS means that a server could not apply a delta,
// and that all writers should publish again without a base.
//
// The result has the version under the scope's name, the upload under that and a slash, and the
// version again under the path of each tensor of which this writer should keep a copy.
Pending StartPublish(internal::ClientState& client, const VersionToPublish& version);

}  // namespace sluice
