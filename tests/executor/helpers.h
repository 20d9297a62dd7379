#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/thread/mutex.h"
#include "sluice/executor.h"
#include "tests/support/testing.h"

namespace sluice::test {

// Opens once, and lets a test order ops without sleeping.
class Gate {
 public:
  void Open() {
    MutexLock lock(mutex_);
    open_ = true;
    opened_.NotifyAll();
  }

  absl::Status Wait(absl::Duration timeout = absl::Seconds(60)) {
    const Deadline deadline = After(timeout);
    MutexLock lock(mutex_);
    while (!open_ && opened_.WaitUntil(mutex_, deadline)) continue;
    return open_ ? absl::OkStatus() : DeadlineExceeded("the gate stayed shut");
  }

 private:
  Mutex mutex_;
  CondVar opened_;
  bool open_ ABSL_GUARDED_BY(mutex_) = false;
};

inline float& First(const Variable& variable) {
  return std::get<LoDTensor>(variable).span<float>()[0];
}

// Sets every output to float32 [1].
inline Op Compute(std::string name, std::vector<std::string> inputs,
                  std::vector<std::string> outputs, std::function<float(OpContext&)> formula) {
  auto run = [count = outputs.size(), formula = std::move(formula)](OpContext& context) {
    const float value = formula(context);
    for (int i = 0; i < count; ++i) First(Must(context.Allocate(i, DType::kFloat32, {1}))) = value;
    return absl::OkStatus();
  };
  return {std::move(name), std::move(inputs), std::move(outputs), std::move(run)};
}

inline Op Assign(const std::string& output, float value) {
  return Compute("set " + output, {}, {output}, [value](OpContext&) { return value; });
}

// Writes a token, so it needs to set nothing.
inline Op Action(const std::string& name, std::function<absl::Status(OpContext&)> run) {
  return {name, {}, {"@" + name}, std::move(run)};
}

inline ParallelExecutor OnHost(Program program, int places = 1, int threads = 4) {
  return Must(ParallelExecutor::Create(
      {.places = std::vector<Place>(places), .program = std::move(program), .threads = threads}));
}

// The first element of a variable on each place, after a run.
inline std::vector<float> RunAndFetch(ParallelExecutor& executor, const std::string& name,
                                      const std::vector<Feed>& feeds = {}) {
  const std::vector<Variable> fetched = Must(executor.Run(feeds, {name}))[0];
  std::vector<float> values(fetched.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = First(fetched[i]);
  return values;
}

}  // namespace sluice::test
