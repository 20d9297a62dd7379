#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "collective/backend/backend.h"

namespace sluice::collective {

// Gloo's collectives between two or more processes, on host memory that is not empty. Calls block
// until they finish or the ring fails. Only calls with the same `tag` meet.
class GlooComm {
 public:
  struct Options {
    int rank = 0;
    int size = 0;
    std::string address;
    // Publish this rank's value, and wait for another's.
    std::function<absl::Status(const std::string& value)> post;
    std::function<absl::StatusOr<std::string>(int rank)> fetch;
  };

  // UNIMPLEMENTED in a build without Gloo.
  static absl::StatusOr<std::shared_ptr<GlooComm>> Connect(const Options& options,
                                                           Watchdog& watchdog);
  virtual ~GlooComm() = default;

  // These take the mean as a sum.
  virtual absl::Status AllReduce(uint32_t tag, const Buffer& in, const Buffer& out,
                                 Reduction reduction) = 0;
  virtual absl::Status Reduce(uint32_t tag, const Buffer& in, const Buffer& out,
                              Reduction reduction) = 0;
  // `out` is this rank's part of `in`, or apart from it.
  virtual absl::Status ReduceScatter(uint32_t tag, const Buffer& in, const Buffer& out,
                                     Reduction reduction) = 0;

  virtual absl::Status Broadcast(uint32_t tag, const Buffer& data, int root) = 0;
  // `data` already holds this rank's part.
  virtual absl::Status AllGather(uint32_t tag, const Buffer& data,
                                 const std::vector<size_t>& sizes) = 0;
};

}  // namespace sluice::collective
