#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "sluice/variable.h"

namespace sluice {

// One request to one server.
struct Exchange {
  int server = 0;
  v1::Request request;
  std::vector<NamedVariable> values;
  // Gives memory for the `size` bytes of elements of the answer's value number `index`. Without it
  // they go to new host memory. It may be asked again after a broken link.
  std::function<absl::StatusOr<Buffer>(const v1::Value& value, int index, size_t size)> memory_for;
  // Called before an early answer writes to that memory. Train.streams needs it.
  std::function<void()> on_early;
};

// What came of one Exchange.
struct Answer {
  absl::Status status;
  // Whether the status is the server's own. If not, a change may or may not have applied.
  bool from_server = false;
  v1::Response response;
  std::vector<NamedVariable> values;
  // The client itself refused the round, and none of its requests went to any server.
  bool never_sent = false;
};

}  // namespace sluice
