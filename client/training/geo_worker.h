#pragma once

#include <functional>

#include "client/training/geo_trainer.h"
#include "client/training/step.h"

namespace sluice {

// Runs a trainer's calls on its GeoTrainer, in order, on one thread. Thread-safe.
class GeoWorker {
 public:
  // Destroy it after the client's operations have ended.
  explicit GeoWorker(internal::ClientState& client);

  // Ends `operation` with the result of `step`.
  void Start(const OperationPtr& operation, Fence fence, Step step);

  // Runs `action` after the earlier calls, and waits for it.
  absl::Status Run(const char* verb, std::function<absl::Status(GeoTrainer&)> action);

 private:
  absl::Status Train(const OperationPtr& operation, Step& step);
  absl::Status RunOnServers(Step step);

  internal::ClientState& client_;
  // Only the thread of `order_` touches `trainer_` and `current_`.
  GeoTrainer trainer_;
  OperationPtr current_;
  Sequencer order_;
};

// GeoWorker::Run for a trainer in geo mode. For any other client it does nothing.
inline absl::Status IfGeo(internal::ClientState& client, const char* verb,
                          std::function<absl::Status(GeoTrainer&)> action) {
  return client.geo != nullptr ? client.geo->Run(verb, std::move(action)) : absl::OkStatus();
}

}  // namespace sluice
