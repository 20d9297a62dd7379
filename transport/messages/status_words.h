#pragma once

#include <string>

#include "absl/strings/ascii.h"
#include "proto/sluice.pb.h"

namespace sluice {

// "sync", "async", "ssp", "geo" or "store", or "standby" for a server of a cluster that has no
// primary.
inline std::string ModeWord(const v1::ServerStatus& status) {
  if (status.has_cluster() && status.cluster().primaries() == 0) return "standby";
  if (status.trainers().empty()) return "store";
  const std::string& name = v1::Mode_Name(status.mode());
  return absl::AsciiStrToLower(name.substr(name.find('_') + 1));
}

// "absent", "working", "waiting", "finished" or "lost".
inline std::string StateWord(v1::ServerStatus::Trainer::State state) {
  return absl::AsciiStrToLower(v1::ServerStatus::Trainer::State_Name(state));
}

}  // namespace sluice
