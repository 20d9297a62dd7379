#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/fluid/engine_adapter.h"
#include "server/fluid/gradients.h"
#include "server/fluid/phases.h"

namespace sluice::fluid {

// What Fluid's trainers ask of a server in each mode. Thread-safe.
//
// Where a Fluid program says more than an optimizer can, stored variables beside the parameter do:
// docs/fluid.md lists them.
class Job {
 public:
  Job(EngineAdapter& adapter, Timer& timer);

  // Applies the gradient, or in synchronous mode holds it for the step.
  void Send(int64_t trainer, const GradientName& name, Variable gradient, StatusCallback done);

  // Outside synchronous mode, barriers and reads pass at once.
  void Pass(Phases::Signal signal, Deadline deadline, StatusCallback done);
  void Complete(int64_t trainer, Deadline deadline, const StatusCallback& done);

  // Moves the learning rate schedules on.
  absl::Status CountSteps(int64_t steps);

  // Geo mode: whether trainers pull only the changed rows of `parameter`, and those rows.
  bool PullsChangedRows(const std::string& parameter);
  absl::StatusOr<Variable> TakeChangedRows(int64_t trainer, const std::string& parameter);

  void Close(const absl::Status& why) { phases_.Close(why); }

 private:
  // What the engine is given for one step of Fluid's.
  struct Step {
    std::map<int, std::vector<NamedVariable>> pushes;  // By rank.
    // Gradients without rows, for a step that comes first and only moves the optimizer's count.
    std::vector<NamedVariable> blank;
    // The parameters that have been given dense zeros.
    std::set<std::string> padded;
  };

  bool synchronous() const;
  absl::Status CheckRank(int64_t trainer) const;
  absl::Status Admit(int64_t trainer, const GradientName& name, const Variable& gradient);
  // Appends what the engine must be given for `gradient`.
  absl::Status Append(const std::string& parameter, Variable gradient, Step& step,
                      std::vector<NamedVariable>& to);
  bool NeedsBlankStep(const std::string& parameter);
  void ApplyNow(int rank, const std::string& parameter, Variable gradient, StatusCallback done);
  void ApplyStep(Phases::Shares shares, const StatusCallback& done);
  // Pushes the blank gradients, if there are any, and once those have applied the real ones.
  void Push(Step step, bool end_step, StatusCallback done);
  absl::StatusOr<Step> Prepare(Phases::Shares shares);
  void MarkChanged(const std::string& parameter, std::span<const int64_t> rows);

  EngineAdapter& adapter_;
  Phases phases_;

  Mutex schedule_mutex_;
  int64_t counted_steps_ ABSL_GUARDED_BY(schedule_mutex_) = 0;
  // Each scheduled parameter's rates. Looked up at the first step.
  std::optional<std::map<std::string, LoDTensor>> schedules_ ABSL_GUARDED_BY(schedule_mutex_);

  Mutex started_mutex_;
  // The parameters that have had a sparse gradient.
  std::set<std::string> started_ ABSL_GUARDED_BY(started_mutex_);

  Mutex changed_mutex_;
  // By parameter and then by trainer.
  std::map<std::string, std::vector<std::set<int64_t>>> changed_ ABSL_GUARDED_BY(changed_mutex_);
};

}  // namespace sluice::fluid
