#include "server/rpc/connection_table.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

// Health checks and reflection need no token, and their requests are tiny.
constexpr uint64_t kMostIncomingOfStrangers = 8 * kMiB;
// No network fills memory faster than this.
constexpr double kMostIncomingPerSecond = 16e9;
constexpr absl::Duration kShortestWatchPeriod = absl::Milliseconds(4);
constexpr absl::Duration kLongestWatchPeriod = absl::Milliseconds(100);
// Measuring takes system calls for every connection, so it waits for the process to grow by this
// much, or for this long.
constexpr uint64_t kGrowthToMeasure = 2 * kMiB;
constexpr absl::Duration kTimeToMeasure = absl::Seconds(1);

}  // namespace

ConnectionTable::ConnectionTable(MemoryBudget budget, Evictor& evictor)
    : budget_(std::move(budget)), evictor_(evictor) {
  timer_.Schedule(Clock::now(), [this] { Watch(); });
}

bool ConnectionTable::Add(int socket) {
  const std::string peer = PeerOf(socket);
  if (peer.empty()) return false;
  auto connection = std::make_shared<Connection>(socket, peer, evictor_.NewAccount());
  connection->account().AddBreaker([weak = std::weak_ptr(connection)] {
    if (const std::shared_ptr<Connection> open = weak.lock()) open->Cut();
  });
  MutexLock lock(mutex_);
  std::shared_ptr<Connection>& listed = by_peer_[peer];
  if (listed != nullptr && listed->socket() != socket && listed->is_open()) return false;
  listed = std::move(connection);
  return true;
}

std::shared_ptr<Connection> ConnectionTable::Find(std::string peer) {
  if (const size_t zone = peer.find('%'); zone != std::string::npos) {
    peer.erase(zone, peer.find(']') - zone);
  }
  {
    MutexLock lock(mutex_);
    if (const auto found = by_peer_.find(peer); found != by_peer_.end()) return found->second;
  }
  return std::make_shared<Connection>(-1, std::move(peer), evictor_.NewAccount());
}

void ConnectionTable::Watch() {
  const uint64_t resident = resident_.bytes();
  least_resident_bytes_ = std::min(least_resident_bytes_, resident);
  if (resident == 0 || resident >= least_resident_bytes_ + kGrowthToMeasure ||
      Since(measured_) > kTimeToMeasure) {
    least_resident_bytes_ = resident;
    measured_ = Clock::now();
    Relieve(MeasureAll());
  }
  const double room = static_cast<double>(budget_.free()) - budget_.pool_usage().idle_bytes;
  const absl::Duration period = std::clamp(absl::Seconds(room / kMostIncomingPerSecond),
                                           kShortestWatchPeriod, kLongestWatchPeriod);
  timer_.Schedule(After(period), [this] { Watch(); });
}

ConnectionTable::Connections ConnectionTable::MeasureAll() {
  Connections all;
  {
    MutexLock lock(mutex_);
    for (const auto& [peer, connection] : by_peer_) all.push_back(connection);
  }
  std::multimap<uint64_t, std::shared_ptr<Connection>, std::greater<>> by_incoming;
  for (const std::shared_ptr<Connection>& connection : all) {
    if (connection->Measure()) {
      by_incoming.emplace(connection->incoming(), connection);
      continue;
    }
    MutexLock lock(mutex_);
    const auto found = by_peer_.find(connection->peer());
    if (found != by_peer_.end() && found->second == connection) by_peer_.erase(found);
  }
  all.clear();
  for (auto& [bytes, connection] : by_incoming) all.push_back(std::move(connection));
  return all;
}

void ConnectionTable::Relieve(const Connections& connections) {
  uint64_t of_strangers = 0;
  uint64_t of_all = 0;
  for (auto next = connections.rbegin(); next != connections.rend(); ++next) {
    Connection& connection = **next;
    if (!connection.authenticated()) {
      of_strangers += connection.incoming();
      if (of_strangers > kMostIncomingOfStrangers) connection.Cut();
    }
    of_all += connection.incoming();
  }
  const auto shortfall = [this] {
    return std::max(budget_.overdrawn(), kOverdraftOfWriters) - kOverdraftOfWriters;
  };
  if (shortfall() == 0 || evictor_.Evict(shortfall, /*what_it_can=*/true)) return;
  // Only writers are left. The chunks of ordinary transfers stay within the allowance.
  for (const std::shared_ptr<Connection>& connection : connections) {
    if (shortfall() == 0 || of_all <= MemoryBudget::kOverheadAllowance) return;
    const uint64_t bytes = connection->incoming();
    const absl::Status why =
        ResourceExhausted("the server has no room for a message of over ", FormatBytes(bytes),
                          " within its limit of ", FormatBytes(budget_.limit()),
                          "; raise --max-memory or send less in one call");
    of_all -= std::min(of_all, bytes);
    if (connection->RefuseUnreadCalls(why)) continue;
    LogWarning(Cat("closing the connection from ", connection->peer(), ": ", why.message()));
    connection->Cut();
  }
}

}  // namespace sluice
