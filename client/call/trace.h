#pragma once

#include <cstdint>

#include "core/hash.h"
#include "core/trace.h"
#include "proto/sluice.pb.h"

namespace sluice {

// A client's side of `sluice trace`: it records while its servers keep asking. Thread-safe.
class ClientTrace {
 public:
  // The track of the user's calls.
  static constexpr char kCalls[] = "calls";

  // Add to it only while it is leased.
  TraceRecorder& recorder() { return recorder_; }

  // The frame that answers `prompt`.
  v1::Frame Answer(const v1::TracePrompt& prompt);
  // A frame with what was recorded since the last one.
  v1::Frame Take();

 private:
  const uint64_t process_ = RandomId();
  TraceRecorder recorder_{1 << 15};
};

}  // namespace sluice
