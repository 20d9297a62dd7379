#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/rendezvous.pb.h"
#include "sluice/communicator.h"

// What a rank can check by itself, before it meets the others.
namespace sluice::collective {

struct PreparedJoin {
  // All but the invitation.
  v1::MeetRequest::Join join;
  // Host and devices, for people.
  std::string description;
};

// Also loads NCCL, if a place is a GPU.
absl::StatusOr<PreparedJoin> PrepareJoin(const CommunicatorOptions& options);

// A warning if `folder` has too little room for NCCL's buffers between GPUs of one host.
std::optional<std::string> CheckSharedMemory(const std::string& folder = "/dev/shm");

// Says what to change when NCCL's start-up has failed or timed out.
absl::Status AddNcclAdvice(const absl::Status& status);

}  // namespace sluice::collective
