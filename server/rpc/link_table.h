#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/engine.h"
#include "server/rpc/evictor.h"
#include "transport/link.h"

namespace sluice {

struct OpenLink {
  Caller caller;
  size_t chunk_bytes = 0;
  std::shared_ptr<Link> link;
  std::string address;
  std::shared_ptr<MemoryAccount> account;
  // Null for a link that feeds a backup. Only compared.
  const Engine* engine = nullptr;
  // If links of its kind are never evicted, how many channels all of them may have. Otherwise 0.
  uint64_t lasting_channels = 0;
  // It is sent the cluster's maps.
  bool watches = false;
};

// The links that are open to a server, one for each client. Thread-safe. Its lock is never held
// while it calls a link.
class LinkTable {
 public:
  // Lists the link unless its client has a newer one, and closes whichever of the two is older.
  void Add(const OpenLink& link);
  // For a link that has closed.
  void Remove(const Caller& caller);
  // Its `link` is null if the client has none.
  OpenLink Find(uint64_t client) const;
  std::vector<std::shared_ptr<Link>> Select(
      const std::function<bool(const OpenLink&)>& matches = nullptr) const;

  void SendMap(const v1::ClusterMap& map) const;
  void CloseLinksOf(const Engine& engine) const;
  // Adds the trainers' addresses, and the links that have channels.
  void Report(v1::ServerStatus& status) const;
  // Asks clients to hang up once their calls are done, waits for that, and closes what is left.
  void Drain(Deadline deadline);

 private:
  mutable Mutex mutex_;
  CondVar emptied_;
  std::map<uint64_t, OpenLink> open_ ABSL_GUARDED_BY(mutex_);  // By client.
};

}  // namespace sluice
