#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/thread/timer.h"
#include "transport/dialer.h"
#include "transport/messages/cluster_map.h"

namespace sluice {

// Keeps the newest map of a cluster. It has a link to each server on that map, over which the
// server sends every map that it learns of, and echoes heartbeats. So a map gets around for as long
// as any one server can be reached, and without the arbiter. Thread-safe.
//
// Close it, then stop the timer and destroy the dialer, and only then destroy it.
class ClusterWatch {
 public:
  struct Options {
    // A client's list of servers. These are asked whatever the map says, and a cluster that has not
    // formed begins with them.
    std::vector<std::string> seeds;
    // For a server: its own id.
    uint64_t self = 0;
    // Gets newer maps in order, with no lock held that the watch's other methods take.
    std::function<void(const MapPtr&)> on_map;
  };

  ClusterWatch(Options options, Dialer& dialer, Timer& timer)
      : options_(std::move(options)), dialer_(dialer), timer_(timer) {}

  void Start() { UpdateContacts(); }
  void Close();

  // Never null. Its epoch is 0 until one has come.
  MapPtr map() const;
  // Takes a map that has come another way, unless it is older.
  void Adopt(const v1::ClusterMap& map);
  // Returns the first map that is `wanted`, or the newest at the deadline.
  MapPtr Await(const std::function<bool(const v1::ClusterMap&)>& wanted, Deadline deadline);

  // The time since that server was heard, or else since it came on the map.
  absl::Duration SilenceOf(const MapServer& server) const;
  bool IsLinkedTo(const MapServer& server) const;
  // The id of that seed's map, or 0 while there is no link to it.
  uint64_t ClusterOfSeed(const std::string& seed) const;

 private:
  class Contact;
  // An address, and the id of the server there. That is 0 for a seed.
  using Key = std::pair<std::string, uint64_t>;

  bool Replaces(const v1::ClusterMap& map) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateContacts();
  std::shared_ptr<Contact> ContactOf(const MapServer& server) const;

  const Options options_;
  Dialer& dialer_;
  Timer& timer_;

  // Held while a map is passed on, and taken before `mutex_`.
  Mutex adopting_;
  mutable Mutex mutex_;
  CondVar changed_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  MapPtr map_ ABSL_GUARDED_BY(mutex_) = std::make_shared<v1::ClusterMap>();
  std::map<Key, std::shared_ptr<Contact>> contacts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
