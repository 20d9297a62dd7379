#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"

namespace sluice {

// Keeps a cluster's map, and lets exactly one map follow each. Its calls may block. Not
// thread-safe.
class Arbiter {
 public:
  virtual ~Arbiter() = default;

  // The newest map, or one of epoch 0 if there is none.
  virtual absl::StatusOr<v1::ClusterMap> Read() = 0;
  // Stores `next` if the newest map is the one before it, of the same cluster. Only Read tells
  // whether it did, also after an error.
  virtual absl::Status Propose(const v1::ClusterMap& next) = 0;
};

// Each epoch is a file in `folder`, which it creates if need be. The file system must have hard
// links.
absl::StatusOr<std::unique_ptr<Arbiter>> NewFolderArbiter(const std::string& folder);

}  // namespace sluice
