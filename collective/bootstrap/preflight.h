#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/rendezvous.pb.h"
#include "sluice/communicator.h"

// What a rank can check by itself, before it meets the others.
namespace sluice::collective {

struct PreparedJoin {
  // The request to join, complete except for rank 0's BootstrapInfo.
  v1::MeetRequest::Join join;
  // Names the host and the devices, for Communicator::description.
  std::string description;
};

// Checks the options and describes this rank. It also loads NCCL if a place is a GPU.
absl::StatusOr<PreparedJoin> PrepareJoin(const CommunicatorOptions& options);

// Returns a warning if `folder` has too little room for NCCL's buffers between GPUs of one host.
std::optional<std::string> CheckSharedMemory(const std::string& folder = "/dev/shm");

// Adds advice on what to change to an error of NCCL's start-up. Other errors stay as they are.
absl::Status AddNcclAdvice(const absl::Status& status);

}  // namespace sluice::collective
