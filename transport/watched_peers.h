#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/thread/mutex.h"

namespace sluice {

class Lane;

// Where the lanes that watch a cluster's servers have found them. A failover opens new links, and
// those go to the same places without asking a name server, which may have failed too. A place
// counts only while its lane is open, because another process may get that address afterwards.
// Thread-safe.
class WatchedPeers {
 public:
  // `peer` is the numeric HOST:PORT at which `lane` has reached `address`.
  void Note(const std::string& address, std::string peer, const std::shared_ptr<Lane>& lane) {
    MutexLock lock(mutex_);
    std::erase_if(peers_, [](const auto& entry) { return entry.second.lane.expired(); });
    peers_[address] = {std::move(peer), lane};
  }

  // Empty if no such lane is open.
  std::string Find(const std::string& address) const {
    MutexLock lock(mutex_);
    const auto found = peers_.find(address);
    return found != peers_.end() && !found->second.lane.expired() ? found->second.peer : "";
  }

 private:
  struct Entry {
    std::string peer;
    std::weak_ptr<Lane> lane;
  };

  mutable Mutex mutex_;
  std::map<std::string, Entry> peers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
