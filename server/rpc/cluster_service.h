#pragma once

#include <memory>

#include "server/engine.h"
#include "transport/link.h"

namespace sluice {

inline constexpr int kMostChannelsOfFeed = 2;

// Serves a link over which a primary feeds a backup.
class FeedHandler : public Link::Handler {
 public:
  // Comes before any frame.
  virtual void set_link(const std::shared_ptr<Link>& link) = 0;
};

// What the sluice.v1 service asks of a server that is in a cluster. Thread-safe.
class ClusterService {
 public:
  virtual ~ClusterService() = default;

  // The engine of the partition that the caller names. UNAVAILABLE unless its primary is here.
  virtual absl::StatusOr<std::shared_ptr<Engine>> FindPrimary(const Caller& caller) = 0;
  virtual absl::StatusOr<std::shared_ptr<FeedHandler>> AcceptFeed(const v1::Feed& feed,
                                                                  v1::Welcome& welcome) = 0;
  virtual int partitions() const = 0;

  // These are about the links that are for neither of those.

  virtual void Greet(const Caller& caller, const v1::Hello& hello, v1::Welcome& welcome) = 0;
  // A heartbeat has come from the one with that Hello.server_id.
  virtual void Heard(uint64_t server) = 0;
  virtual Reply Serve(const Caller& caller, const v1::Request& request) = 0;
};

}  // namespace sluice
