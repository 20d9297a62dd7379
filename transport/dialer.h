#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "sluice/options.h"

namespace grpc {
class ChannelCredentials;
class CompletionQueue;
}  // namespace grpc

namespace sluice {

class EventLoop;
class Lane;

// Opens lanes to servers, and owns the threads that serve them. Thread-safe.
class Dialer {
 public:
  using Done = std::function<void(const std::shared_ptr<Lane>&, absl::StatusOr<v1::Welcome>)>;

  static absl::StatusOr<std::unique_ptr<Dialer>> Create(const Credentials& credentials);
  // Waits until every lane is destroyed.
  ~Dialer();

  // Connects afresh and exchanges Hello and Welcome. `done` runs once, on the event loop. Cancel
  // the returned lane to give up.
  std::shared_ptr<Lane> Dial(const std::string& address, v1::Hello hello, Done done);

  EventLoop& loop() const { return *loop_; }

  // Starts one more thread for a bulk lane, while there are cores for it.
  void AddThread();

 private:
  Dialer();

  std::string token_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
  std::atomic<int> bulk_lanes_ = 0;
  std::unique_ptr<grpc::CompletionQueue> queue_;
  std::unique_ptr<EventLoop> loop_;
};

}  // namespace sluice
