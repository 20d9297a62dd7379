#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "collective/backend/backend.h"

namespace sluice::collective {

// Runs Gloo's collectives between two or more processes, on host buffers that are not empty. Calls
// block until they finish or the ring fails. A call exchanges data only with calls that have the
// same `tag`.
class GlooComm {
 public:
  struct Options {
    int rank = 0;
    int size = 0;
    std::string address;
    // The ranks exchange addresses through these: `post` publishes this rank's, and `fetch` waits
    // for another rank's.
    std::function<absl::Status(const std::string& value)> post;
    std::function<absl::StatusOr<std::string>(int rank)> fetch;
  };

  // Connects to every other rank. Fails with UNIMPLEMENTED in a build without Gloo.
  static absl::StatusOr<std::shared_ptr<GlooComm>> Connect(const Options& options,
                                                           Watchdog& watchdog);
  virtual ~GlooComm() = default;

  // For the mean, these three give the sum, and the caller divides.
  virtual absl::Status AllReduce(uint32_t tag, const Buffer& in, const Buffer& out,
                                 Reduction reduction) = 0;
  virtual absl::Status Reduce(uint32_t tag, const Buffer& in, const Buffer& out,
                              Reduction reduction) = 0;
  // `out` is either this rank's part of `in`, or does not overlap it.
  virtual absl::Status ReduceScatter(uint32_t tag, const Buffer& in, const Buffer& out,
                                     Reduction reduction) = 0;

  virtual absl::Status Broadcast(uint32_t tag, const Buffer& data, int root) = 0;
  // `data` already holds this rank's part.
  virtual absl::Status AllGather(uint32_t tag, const Buffer& data,
                                 const std::vector<size_t>& sizes) = 0;
};

}  // namespace sluice::collective
