#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/thread/mutex.h"

namespace sluice {

// A trainer's account of the memory that each server keeps for its pushes. Every push uses some of
// it up, and the answer says how much there is then. Thread-safe.
class GrantedRoom {
 public:
  struct Spent {
    // The push fits the room that was left, so this server will not refuse it.
    bool fits = false;
    // For Request.room.
    uint64_t wanted = 0;
    // For Renew.
    uint64_t mark = 0;
  };

  explicit GrantedRoom(int servers) : accounts_(servers) {}

  // For a push that needs at most `bytes` on that server, and is sent next.
  Spent Spend(int server, uint64_t bytes) {
    MutexLock lock(mutex_);
    Account& account = accounts_[server];
    account.spent += bytes;
    // Batches vary, and the next push may start before this one is answered.
    account.wanted = std::max(2 * bytes, account.wanted - account.wanted / 16);
    return {bytes == 0 || account.spent <= account.granted_until, account.wanted, account.spent};
  }

  // For the declaration of a parameter whose pushes are expected to need `bytes` on that server.
  Spent Expect(int server, uint64_t bytes) {
    MutexLock lock(mutex_);
    Account& account = accounts_[server];
    account.wanted += bytes;
    // A declaration may overtake the pushes that are not answered yet.
    return {true, account.wanted, account.answered};
  }

  void Renew(int server, uint64_t mark, uint64_t room) {
    MutexLock lock(mutex_);
    Account& account = accounts_[server];
    if (mark < account.answered) return;
    account.answered = mark;
    account.granted_until = mark + room;
  }

 private:
  // All but `wanted` count the bytes of all pushes so far.
  struct Account {
    uint64_t spent = 0;
    uint64_t answered = 0;
    uint64_t granted_until = 0;
    uint64_t wanted = 0;
  };

  Mutex mutex_;
  std::vector<Account> accounts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
