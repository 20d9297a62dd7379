#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

namespace sluice::test {

// Passes TCP connections from a free loopback port on to another loopback port, and breaks them on
// request. Thread-safe.
class Relay {
 public:
  explicit Relay(int target_port);
  ~Relay();

  std::string address() const;

  // New connections go there.
  void Retarget(int port) { target_ = port; }
  // Throws away what the target sends, until the next cut.
  void DropReplies() { drop_replies_ = true; }
  // Passes nothing, either way, while set.
  void Freeze(bool frozen) { frozen_ = frozen; }
  // Closes every connection, and returns when that is done.
  void Cut();
  // Cuts after each further `bytes` have passed. 0 stops that.
  void CutEvery(uint64_t bytes) { cut_every_ = bytes; }

  uint64_t bytes_passed() const { return passed_; }
  int cuts() const { return cuts_; }

 private:
  void Run();

  int listener_ = -1;
  int port_ = 0;
  std::atomic<int> target_;
  std::atomic<bool> drop_replies_ = false;
  std::atomic<bool> frozen_ = false;
  std::atomic<bool> cut_ = false;
  std::atomic<bool> stop_ = false;
  std::atomic<uint64_t> cut_every_ = 0;
  std::atomic<uint64_t> passed_ = 0;
  std::atomic<int> cuts_ = 0;
  std::thread thread_;
};

}  // namespace sluice::test
