#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/options.h"
#include "sluice/variable.h"

namespace sluice {

struct FluidClientOptions {
  // HOST:PORT
  std::string server;
  int trainer_id = 0;
  // For each call, including the wait for the server to come up.
  absl::Duration timeout = absl::Seconds(120);
  // Paddle's own servers take none.
  Credentials credentials;
};

// Calls sendrecv.SendRecvService on one server, Paddle Fluid's or Sluice's. Calls block, and are
// never sent twice. Thread-safe. Copies share the connection.
class FluidClient {
 public:
  // Does not wait for the server.
  static absl::StatusOr<FluidClient> Create(FluidClientOptions options);

  // Paddle's server applies the gradient of this name. It may crash on a name that it does not
  // know.
  absl::Status Send(const std::string& name, const Variable& value, Stream stream = nullptr) const;
  // A synchronous server answers only between a step and its last fetch barrier.
  absl::StatusOr<Variable> Get(const std::string& name, Place place = Place::Host()) const;
  // Get, at any point of a step.
  absl::StatusOr<Variable> GetNoBarrier(const std::string& name, Place place = Place::Host()) const;
  // The rows of `table` that int64 `ids` name.
  absl::StatusOr<Variable> Prefetch(const std::string& table, const LoDTensor& ids,
                                    Place place = Place::Host()) const;

  // This trainer has sent the step's gradients; has read its parameters; has left the job.
  absl::Status BatchBarrier() const;
  absl::Status FetchBarrier() const;
  absl::Status Complete() const;

 private:
  struct State;

  explicit FluidClient(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace sluice
