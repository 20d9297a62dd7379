#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/rpc/memory_account.h"

namespace sluice {

// The HOST:PORT at the other end of a socket, with no IPv6 zone, or "" if there is none.
std::string PeerOf(int socket);

// A socket that the server has accepted and handed to gRPC, which owns it. Thread-safe.
//
// gRPC holds a message until it is whole, whatever its size, and does not say how much it holds.
// The kernel knows how many bytes gRPC has read, and the lanes know how many it has delivered, so
// this class charges the difference to its account.
class Connection {
 public:
  // Ends a call whose request has not arrived, and returns whether there was one.
  using Refuse = std::function<bool(const absl::Status&)>;

  Connection(int socket, std::string peer, std::shared_ptr<MemoryAccount> account);
  Connection(const Connection&) = delete;
  ~Connection();

  int socket() const { return socket_; }
  const std::string& peer() const { return peer_; }
  MemoryAccount& account() const { return *account_; }
  // Whether gRPC still has it open.
  bool is_open() const { return PeerOf(socket_) == peer_; }

  void OnLaneOpened() { ++lanes_; }
  void OnLaneEnded();
  // A call on it has presented a token, or needed none.
  void OnAuthenticated(bool may_write);
  bool authenticated() const { return authenticated_; }
  void OnDelivered(uint64_t message_bytes);
  void OnWritten(uint64_t message_bytes);

  // Brings incoming() and its charge up to date. Returns false once the connection has ended.
  bool Measure();
  // About what gRPC holds of messages that it has not delivered.
  uint64_t incoming() const { return incoming_; }

  // Has RefuseUnreadCalls run `refuse` for as long as that exists.
  void AddUnreadCall(const std::shared_ptr<Refuse>& refuse);
  // Returns whether there were any.
  bool RefuseUnreadCalls(const absl::Status& why);
  // Breaks it, so that gRPC drops all that it holds for it in both directions.
  void Cut();

 private:
  void SetIncoming(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // gRPC may have closed it, and the number may be another file's by now.
  const int socket_;
  const std::string peer_;
  const std::shared_ptr<MemoryAccount> account_;
  std::atomic<int> lanes_ = 0;
  std::atomic<bool> authenticated_ = false;
  std::atomic<bool> may_write_ = false;
  // The bytes that gRPC has let go of since the last Measure, or all of them.
  std::atomic<uint64_t> released_ = 0;
  std::atomic<bool> released_all_ = false;
  std::atomic<uint64_t> incoming_ = 0;  // Changes under the lock.

  Mutex mutex_;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t bytes_read_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point measured_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  std::vector<std::weak_ptr<Refuse>> unread_calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
