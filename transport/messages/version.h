#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "proto/sluice.pb.h"

namespace sluice {

// The capabilities. Each names something that a peer can do beyond release 1.

// The server holds a push until it is confirmed.
inline constexpr char kHeldPushes[] = "held-pushes";
// The server or the client takes part in a Review.
inline constexpr char kReviews[] = "reviews";
// The server takes edits, scans, imports, padding ids and withdrawals.
inline constexpr char kEdits[] = "edits";
// The server pools bags, and compares rows by their digests.
inline constexpr char kRowForms[] = "row-forms";
// The server takes messages whose chunks are smaller than the link's.
inline constexpr char kChunkSizes[] = "chunk-sizes";
// The server stores float8, complex numbers, and unsigned integers beyond uint8.
inline constexpr char kMoreDTypes[] = "more-dtypes";
// The server has deltas, slices, joint commits, tied variables and earlier versions.
inline constexpr char kDeltas[] = "deltas";
// The client follows a cluster's map.
inline constexpr char kClusters[] = "clusters";

// What one end of a link says about itself in Hello or Welcome. Release 1 says nothing, so a
// Version with no number and no capabilities stands for it.
struct Version {
  // This build's. A new capability is added to the list in its definition.
  static Version Current();

  // `handshake` is a v1::Hello or a v1::Welcome.
  template <typename Handshake>
  static Version Of(const Handshake& handshake) {
    return {handshake.version(),
            {handshake.capabilities().begin(), handshake.capabilities().end()}};
  }
  template <typename Handshake>
  void WriteTo(Handshake& handshake) const {
    handshake.set_version(number);
    handshake.mutable_capabilities()->Assign(capabilities.begin(), capabilities.end());
  }

  // Every version has the empty capability.
  bool Has(std::string_view capability) const;
  // `version "0.2.0"` or `release 1`. It is short and on one line, whatever the peer sent.
  std::string Name() const;

  std::string number;
  std::vector<std::string> capabilities;
};

// A client's error for a request that it does not send, because the server lacks `capability`.
absl::Status MissingCapability(const v1::Request& request, std::string_view capability,
                               const Version& client, const std::string& server_address,
                               const Version& server);

// A server's error for an operation that is not in its schema. The arguments are Version::Name().
absl::Status UnknownOperation(const std::string& client, const std::string& server);

}  // namespace sluice
