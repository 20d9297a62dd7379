#pragma once

#include <memory>
#include <vector>

#include "server/engine.h"

namespace sluice {

// What differs between a server on its own and one of a cluster. Thread-safe.
class ServerRole {
 public:
  virtual ~ServerRole() = default;

  // Call it once the server listens on that port.
  virtual absl::Status Join(int port) = 0;
  // As Server's.
  virtual bool WaitForJob(Deadline deadline) = 0;
  virtual absl::Status job_failure() const = 0;
  virtual v1::ServerStatus Status() const = 0;

  // Stopping takes these steps, and the engines stop before the last.

  // Has backups take over where they can. Returns the engines of the partitions that stay here.
  virtual std::vector<std::shared_ptr<Engine>> HandOver(Deadline deadline) = 0;
  // If the arbiter has not let them take over yet, has their clients wait for that, as after a
  // crash. Call it before the engines refuse calls.
  virtual void HangUpWhereBackupsWait() = 0;
  // A server is given partitions until the map shows that it stops, and a takeover may outlast
  // HandOver. Their earlier primaries do not save them. Returns all engines that are here in the
  // end.
  virtual std::vector<std::shared_ptr<Engine>> FinishTakeovers() = 0;
  virtual void Leave() = 0;
};

class LoneServer final : public ServerRole {
 public:
  explicit LoneServer(Engine& engine) : engine_(engine) {}

  absl::Status Join(int) override { return absl::OkStatus(); }
  bool WaitForJob(Deadline deadline) override { return engine_.WaitForJob(Until(deadline)); }
  absl::Status job_failure() const override { return engine_.job_failure(); }
  v1::ServerStatus Status() const override { return engine_.Status(); }
  std::vector<std::shared_ptr<Engine>> HandOver(Deadline) override { return {}; }
  void HangUpWhereBackupsWait() override {}
  std::vector<std::shared_ptr<Engine>> FinishTakeovers() override { return {}; }
  void Leave() override {}

 private:
  Engine& engine_;
};

}  // namespace sluice
