#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/trace.h"
#include "proto/sluice.pb.h"

namespace sluice {

// Puts the spans of servers and their clients on this process's time line. Not thread-safe.
class TraceMerger {
 public:
  explicit TraceMerger(std::vector<std::string> servers);

  // Takes a server's answer to a Trace request that left at `asked` and was back at `answered`.
  void Add(int server, v1::Response response, absl::Time asked, absl::Time answered);

  size_t spans() const { return spans_; }
  // Spans for which some process had no room.
  uint64_t dropped() const { return dropped_; }

  // The servers that answered, then the trainers by rank, then the other clients that made calls.
  std::vector<ProcessTrace> Finish() &&;

 private:
  struct Source {
    // How far its clock is ahead of the one that asked it.
    absl::Duration Lead() const;

    std::string origin;
    int rank = -1;
    std::vector<TraceSpan> spans;
    // From the quickest round trip, which was with the server `via` if the source is a client.
    absl::Duration lead;
    absl::Duration uncertainty = absl::InfiniteDuration();
    int via = 0;
  };

  void Absorb(v1::Spans& spans, int server, Source& source);

  const std::vector<std::string> addresses_;
  std::vector<Source> servers_;
  std::map<uint64_t, Source> clients_;
  size_t spans_ = 0;
  uint64_t dropped_ = 0;
};

}  // namespace sluice
