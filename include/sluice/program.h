#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

namespace sluice {

// What a running op sees of one place. Inputs and outputs are numbered as the op lists them.
// Valid until the op finishes.
class OpContext {
 public:
  virtual Place place() const = 0;
  // On a GPU, the op queues its work here and returns. The inputs are ready for work on this
  // stream, and the op's device is current. Null on the CPU.
  virtual Stream stream() const = 0;

  // This place's number among the executor's places, and how many those are.
  virtual int place_index() const = 0;
  virtual int place_count() const = 0;
  // For a joint op: its context on another place.
  virtual OpContext& On(int place_index) = 0;

  // The rows of this run's batch on this place, and on all places of all processes.
  virtual int64_t samples() const = 0;
  virtual int64_t total_samples() const = 0;

  // To change a variable in place, list it as an input and as an output, and write to its elements.
  virtual const Variable& input(int index) const = 0;

  // Sets an output to a tensor for the op to fill. Its memory is reused from run to run.
  virtual absl::StatusOr<LoDTensor> Allocate(int output, DType dtype, Dims dims) = 0;
  // `value` must not share memory with another variable that is changed in place.
  virtual void Set(int output, Variable value) = 0;

  // Lets the op wait without holding a thread. Once the op has returned and the result has been
  // called, from any thread, `then` runs on one of the executor's threads and the op finishes.
  // `then` is skipped after an error. Dropping the result uncalled fails the op.
  virtual std::function<void(const absl::Status&)> Defer(std::function<absl::Status()> then) = 0;

 protected:
  ~OpContext() = default;
};

struct Op {
  // For errors, graphs and traces. Need not be unique.
  std::string name;
  std::vector<std::string> inputs;
  // The op must set each of these that is not also an input.
  std::vector<std::string> outputs;
  // Called for each place, maybe for several at once.
  std::function<absl::Status(OpContext&)> run;
  // On a GPU, ops with different numbers, from 0 to 15, use different streams.
  int stream_index = 0;
  // Called once for all places instead, with the first one's context, on streams that only joint
  // ops use. A gradient that a joint op reads is the op's to combine: it gets no allreduce.
  bool joint = false;
};

// Running a program gives the result of running its ops one after another.
using Program = std::vector<Op>;

// "w@GRAD" for "w".
inline std::string GradientOf(std::string_view name) { return std::string(name) + "@GRAD"; }

}  // namespace sluice
