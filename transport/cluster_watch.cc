#include "transport/cluster_watch.h"

#include <algorithm>
#include <set>

#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"
#include "transport/link.h"
#include "transport/messages/version.h"
#include "transport/reconnector.h"

namespace sluice {

// The link to one server.
class ClusterWatch::Contact final : public Reconnector::Listener {
 public:
  Contact(ClusterWatch& watch, const Key& key, absl::Duration failover_timeout)
      : watch_(watch),
        server_(key.second),
        reconnector_({.address = key.first,
                      .timeout = absl::InfiniteDuration(),
                      .channel = {.chunk_bytes = kMinChunkBytes},
                      .heartbeat_period = failover_timeout / 5,
                      // After a cut, TCP may not send again on the old connection for a long time.
                      .patience = 2 * failover_timeout},
                     watch.dialer_, watch.timer_, *this) {}

  Reconnector& reconnector() { return reconnector_; }
  absl::Duration silence() const { return Since(last_heard_.load()); }
  bool is_linked() const { return is_linked_; }
  // That of the map which the server has, or 0 while there is no link.
  uint64_t cluster() const { return cluster_; }

  void Close() {
    reconnector_.StopDialing();
    reconnector_.Close(Clock::now());
  }

 private:
  void OnDialing(v1::Hello& hello) override {
    hello.set_client(client_);
    hello.set_watches(true);
    hello.set_server_id(watch_.options_.self);
    if (server_ == 0) hello.set_server_count(watch_.options_.seeds.size());
    Version::Current().WriteTo(hello);
  }

  void OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) override {
    is_linked_ = server_ == 0 || welcome.server_id() == server_;
    cluster_ = welcome.cluster().id();
    Heard();
    MutexLock lock(mutex_);
    link_ = link;
    first_map_ = welcome.cluster();
  }

  void OnDisconnected() override {
    cluster_ = 0;
    is_linked_ = false;
    MutexLock lock(mutex_);
    link_ = nullptr;
  }

  void OnRefused(const absl::Status& why) override {
    if (watch_.options_.self != 0) LogWarning(Cat("turned away by ", why.message()));
  }

  void OnLost(const absl::Status&) override {}

  void OnHeartbeatDue() override {
    v1::Frame frame;
    frame.set_heartbeat(true);
    if (const std::shared_ptr<Link> open = link()) open->Enqueue(frame).IgnoreError();
  }

  void Flush() override {
    if (const std::shared_ptr<Link> open = link()) open->Flush();
    std::optional<v1::ClusterMap> map;
    {
      MutexLock lock(mutex_);
      map.swap(first_map_);
    }
    if (map) watch_.Adopt(*map);
  }

  std::shared_ptr<ReceiveBuffer> OnFrame(uint64_t, v1::Frame& frame) override {
    Heard();
    if (frame.has_cluster()) {
      cluster_ = frame.cluster().id();
      watch_.Adopt(frame.cluster());
    }
    const std::shared_ptr<Link> stopping = frame.goodbye() ? link() : nullptr;
    if (stopping != nullptr) stopping->Close(Unavailable("it stopped"));
    return nullptr;
  }

  void OnSendFailed(uint64_t, uint64_t, const absl::Status&) override {}

  void Heard() {
    if (is_linked_) last_heard_ = Clock::now();
  }

  std::shared_ptr<Link> link() {
    MutexLock lock(mutex_);
    return link_;
  }

  ClusterWatch& watch_;
  const uint64_t server_;
  const uint64_t client_ = RandomId();
  Reconnector reconnector_;
  // Not with another process that has the address by now.
  std::atomic<bool> is_linked_ = false;
  std::atomic<Clock::time_point> last_heard_ = Clock::now();
  std::atomic<uint64_t> cluster_ = 0;

  Mutex mutex_;
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ClusterMap> first_map_ ABSL_GUARDED_BY(mutex_);
};

void ClusterWatch::Close() {
  MutexLock no_map(adopting_);
  {
    MutexLock lock(mutex_);
    closed_ = true;
  }
  UpdateContacts();
}

MapPtr ClusterWatch::map() const {
  MutexLock lock(mutex_);
  return map_;
}

bool ClusterWatch::Replaces(const v1::ClusterMap& map) const {
  if (closed_ || map.epoch() == 0) return false;
  if (map.id() == map_->id()) return map.epoch() > map_->epoch();
  // A client outlives a cluster whose servers have all been started anew. A server does not.
  const auto knows_old = [id = map_->id()](const auto& entry) {
    return entry.second->cluster() == id;
  };
  return map_->epoch() == 0 || (options_.self == 0 && std::ranges::none_of(contacts_, knows_old));
}

void ClusterWatch::Adopt(const v1::ClusterMap& map) {
  MutexLock in_order(adopting_);
  MapPtr adopted;
  {
    MutexLock lock(mutex_);
    if (!Replaces(map)) return;
    adopted = map_ = std::make_shared<v1::ClusterMap>(map);
    changed_.NotifyAll();
  }
  UpdateContacts();
  if (options_.on_map) options_.on_map(adopted);
}

MapPtr ClusterWatch::Await(const std::function<bool(const v1::ClusterMap&)>& wanted,
                           Deadline deadline) {
  MutexLock lock(mutex_);
  while (!wanted(*map_) && changed_.WaitUntil(mutex_, deadline)) {
  }
  return map_;
}

void ClusterWatch::UpdateContacts() {
  std::vector<std::shared_ptr<Contact>> added;
  std::vector<std::shared_ptr<Contact>> removed;
  {
    MutexLock lock(mutex_);
    std::set<Key> wanted;
    for (const std::string& seed : options_.seeds) wanted.emplace(seed, 0);
    for (const MapServer& server : map_->servers()) {
      if (server.id() != options_.self && !wanted.contains({server.address(), 0}))
        wanted.emplace(server.address(), server.id());
    }
    if (closed_) wanted.clear();
    std::erase_if(contacts_, [&](const auto& entry) {
      if (!wanted.contains(entry.first)) removed.push_back(entry.second);
      return !wanted.contains(entry.first);
    });
    const uint64_t timeout_ms = map_->epoch() != 0 ? map_->failover_timeout_ms() : 1000;
    for (const Key& key : wanted) {
      if (contacts_.contains(key)) continue;
      contacts_[key] =
          added.emplace_back(std::make_shared<Contact>(*this, key, absl::Milliseconds(timeout_ms)));
    }
  }
  for (const std::shared_ptr<Contact>& contact : removed) contact->Close();
  for (const std::shared_ptr<Contact>& contact : added) contact->reconnector().Start(contact);
}

std::shared_ptr<ClusterWatch::Contact> ClusterWatch::ContactOf(const MapServer& server) const {
  MutexLock lock(mutex_);
  const auto found = contacts_.find({server.address(), server.id()});
  return found != contacts_.end() ? found->second : nullptr;
}

absl::Duration ClusterWatch::SilenceOf(const MapServer& server) const {
  const std::shared_ptr<Contact> contact = ContactOf(server);
  return contact != nullptr ? contact->silence() : absl::ZeroDuration();
}

uint64_t ClusterWatch::ClusterOfSeed(const std::string& seed) const {
  MutexLock lock(mutex_);
  const auto found = contacts_.find({seed, 0});
  return found != contacts_.end() ? found->second->cluster() : 0;
}

bool ClusterWatch::IsLinkedTo(const MapServer& server) const {
  const std::shared_ptr<Contact> contact = ContactOf(server);
  return contact != nullptr && contact->is_linked();
}

}  // namespace sluice
