#include "server/fluid/job.h"

#include <atomic>
#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/gradient.h"
#include "server/fluid/optimizer_state.h"
#include "transport/messages/values.h"

namespace sluice::fluid {
namespace {

constexpr char kRatesSuffix[] = "@RATES";
constexpr char kMoveAllRowsSuffix[] = "@MOVE_ALL_ROWS";
constexpr char kPullChangedRowsSuffix[] = "@PULL_CHANGED_ROWS";

absl::StatusOr<std::map<std::string, LoDTensor>> FindSchedules(EngineAdapter& adapter) {
  ASSIGN_OR_RETURN(const std::vector<std::string> parameters, adapter.Parameters());
  std::map<std::string, LoDTensor> schedules;
  for (const std::string& parameter : parameters) {
    const absl::StatusOr<Variable> stored = adapter.Get(parameter + kRatesSuffix);
    if (!stored.ok()) continue;
    const auto* rates = std::get_if<LoDTensor>(&*stored);
    if (rates == nullptr || rates->dtype() != DType::kFloat32 || rates->numel() == 0) {
      return FailedPrecondition(Quote(parameter + kRatesSuffix), " must hold float32 rates");
    }
    schedules[parameter] = *rates;
  }
  return schedules;
}

// Changes the gradient's own memory, which nothing else refers to.
absl::StatusOr<Variable> Scaled(const Variable& gradient, float factor) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  const LoDTensor& values = sparse != nullptr ? sparse->value() : std::get<LoDTensor>(gradient);
  ASSIGN_OR_RETURN(LoDTensor floats, ConvertFloats(values, DType::kFloat32));
  for (float& element : floats.span<float>()) element *= factor;
  if (sparse == nullptr) return floats;
  return SelectedRows::Wrap(sparse->rows_buffer(), sparse->height(), std::move(floats));
}

// A callback that runs `done` at its first error, or when it has been called `count` times.
StatusCallback AfterAll(size_t count, StatusCallback done) {
  auto left = std::make_shared<std::atomic<int64_t>>(count);
  return [left, done = std::move(done)](const absl::Status& status) {
    if (status.ok() ? --*left == 0 : left->exchange(0) > 0) done(status);
  };
}

}  // namespace

Job::Job(EngineAdapter& adapter, Timer& timer)
    : adapter_(adapter),
      phases_(adapter.options().trainers, timer,
              [this](Phases::Shares shares, const StatusCallback& done) {
                ApplyStep(std::move(shares), done);
              }) {}

bool Job::synchronous() const { return TrainsSynchronously(adapter_.options()); }

absl::Status Job::CheckRank(int64_t trainer) const {
  const int trainers = adapter_.options().trainers;
  if (trainer >= 0 && trainer < trainers) return absl::OkStatus();
  return InvalidArgument("there is no trainer ", trainer, " in a job of ", trainers,
                         "; ids count from 0, and --trainers sets their number");
}

absl::Status Job::Admit(int64_t trainer, const GradientName& name, const Variable& gradient) {
  RETURN_IF_ERROR(CheckRank(trainer));
  const absl::StatusOr<v1::Placement> parameter = adapter_.Locate(name.parameter);
  if (!parameter.ok() && !absl::IsNotFound(parameter.status())) return parameter.status();
  if (!parameter.ok() || !parameter->trainable() || parameter->shape().name() != name.parameter) {
    return NotFound("this server has no such parameter; declare it in the file given to --config");
  }
  if (parameter->parts() > 1) return FailedPrecondition("the parameter is split over servers");
  return CheckGradient(*parameter, gradient);
}

void Job::Send(int64_t trainer, const GradientName& name, Variable gradient, StatusCallback done) {
  // Fluid 1.0 has no trainer_id, so a suffix comes first.
  trainer = name.trainer.value_or(trainer);
  if (absl::Status status = Admit(trainer, name, gradient); !status.ok()) {
    return done(Annotate(status, "gradient of ", Quote(name.parameter)));
  }
  const int rank = static_cast<int>(trainer);
  if (!synchronous()) return ApplyNow(rank, name.parameter, std::move(gradient), std::move(done));
  done(phases_.Hold(rank, name.parameter, {std::move(gradient), name.summed}));
}

bool Job::NeedsBlankStep(const std::string& parameter) {
  MutexLock lock(started_mutex_);
  return started_.insert(parameter).second &&
         adapter_.Locate(parameter + kSkipFirstStepSuffix).ok();
}

absl::Status Job::Append(const std::string& parameter, Variable gradient, Step& step,
                         std::vector<NamedVariable>& to) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  if (sparse == nullptr) {
    to.push_back({parameter, std::move(gradient)});
    return absl::OkStatus();
  }
  // Fluid does not count a gradient without rows as a step.
  if (sparse->rows().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::Placement placement, adapter_.Locate(parameter));
  Dims dims = DimsOf(placement.shape());
  if (!placement.table() && adapter_.Locate(parameter + kMoveAllRowsSuffix).ok() &&
      step.padded.insert(parameter).second) {
    ASSIGN_OR_RETURN(LoDTensor zeros, LoDTensor::Zeros(DType::kFloat32, dims));
    to.push_back({parameter, std::move(zeros)});
  }
  // The rows were checked against the parameter, so the sender's idea of the height does not
  // matter.
  const int64_t height = placement.table() ? placement.shape().height() : RowCount(dims);
  ASSIGN_OR_RETURN(SelectedRows rows,
                   SelectedRows::Wrap(sparse->rows_buffer(), height, sparse->value()));
  to.push_back({parameter, std::move(rows)});
  if (NeedsBlankStep(parameter)) {
    ASSIGN_OR_RETURN(SelectedRows none,
                     SelectedRows::Create({}, height, SliceRows(sparse->value(), 0, 0)));
    step.blank.push_back({parameter, std::move(none)});
  }
  return absl::OkStatus();
}

void Job::ApplyNow(int rank, const std::string& parameter, Variable gradient, StatusCallback done) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  if (sparse != nullptr && adapter_.options().mode == Mode::kGeo) {
    done = [this, parameter, delta = *sparse, done](const absl::Status& status) {
      if (status.ok()) MarkChanged(parameter, delta.rows());
      done(status);
    };
  }
  Step step;
  std::vector<NamedVariable> gradients;
  const absl::Status status = Append(parameter, std::move(gradient), step, gradients);
  if (!status.ok() || gradients.empty()) return done(status);
  step.pushes[rank] = std::move(gradients);
  Push(std::move(step), false, std::move(done));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): changed through a structured binding.
absl::StatusOr<Job::Step> Job::Prepare(Phases::Shares shares) {
  Step step;
  for (auto& [rank, slots] : shares) {
    std::vector<NamedVariable>& push = step.pushes[rank];
    for (auto& [parameter, slot] : slots) {
      if (slot.summed) {
        ASSIGN_OR_RETURN(slot.gradient, Scaled(slot.gradient, shares.size()));
      }
      RETURN_IF_ERROR(Append(parameter, std::move(slot.gradient), step, push));
    }
  }
  return step;
}

void Job::ApplyStep(Phases::Shares shares, const StatusCallback& done) {
  absl::StatusOr<Step> step = Prepare(std::move(shares));
  if (!step.ok()) return done(step.status());
  Push(*std::move(step), true,
       [this, done](const absl::Status& status) { done(status.ok() ? CountSteps(1) : status); });
}

void Job::Push(Step step, bool end_step, StatusCallback done) {
  if (step.blank.empty()) {
    const StatusCallback pushed = AfterAll(step.pushes.size(), std::move(done));
    for (auto& [rank, gradients] : step.pushes) {
      adapter_.Push(rank, std::move(gradients), end_step, pushed);
    }
    return;
  }
  Step first;
  for (const auto& [rank, gradients] : step.pushes) first.pushes[rank] = step.blank;
  step.blank.clear();
  Push(std::move(first), end_step,
       [this, end_step, step = std::move(step),
        done = std::move(done)](const absl::Status& status) mutable {
         status.ok() ? Push(std::move(step), end_step, std::move(done)) : done(status);
       });
}

void Job::Pass(Phases::Signal signal, Deadline deadline, StatusCallback done) {
  if (!synchronous()) return done(absl::OkStatus());
  phases_.Pass(signal, -1, deadline, std::move(done));
}

void Job::Complete(int64_t trainer, Deadline deadline, const StatusCallback& done) {
  if (adapter_.options().trainers == 0) return done(absl::OkStatus());
  if (absl::Status status = CheckRank(trainer); !status.ok()) return done(status);
  const int rank = static_cast<int>(trainer);
  if (!synchronous()) return done(adapter_.Finish(rank));
  phases_.Pass(Phases::Signal::kComplete, rank, deadline,
               [this, rank, done](const absl::Status& status) {
                 done(status.ok() ? adapter_.Finish(rank) : status);
               });
}

absl::Status Job::CountSteps(int64_t steps) {
  MutexLock lock(schedule_mutex_);
  if (steps < 0 || steps > INT64_MAX - counted_steps_) {
    return InvalidArgument("the step counter cannot move by ", steps);
  }
  if (!schedules_.has_value()) {
    ASSIGN_OR_RETURN(schedules_, FindSchedules(adapter_));
  }
  const int64_t before = std::exchange(counted_steps_, counted_steps_ + steps);
  for (const auto& [parameter, rates] : *schedules_) {
    const int64_t last = rates.numel() - 1;
    if (before <= last + 1 && counted_steps_ > last + 1) {
      LogWarning(Cat("the schedule of ", Quote(parameter), " has ended; its last rate stays"));
    }
    const float rate = rates.span<float>()[std::min(counted_steps_, last)];
    RETURN_IF_ERROR(adapter_.SetLearningRate(parameter, rate));
  }
  return absl::OkStatus();
}

void Job::MarkChanged(const std::string& parameter, std::span<const int64_t> rows) {
  MutexLock lock(changed_mutex_);
  std::vector<std::set<int64_t>>& by_trainer = changed_[parameter];
  by_trainer.resize(adapter_.options().trainers);
  for (std::set<int64_t>& unseen : by_trainer) unseen.insert(rows.begin(), rows.end());
}

bool Job::PullsChangedRows(const std::string& parameter) {
  if (adapter_.options().mode != Mode::kGeo) return false;
  if (adapter_.Locate(parameter + kPullChangedRowsSuffix).ok()) return true;
  MutexLock lock(changed_mutex_);
  return changed_.contains(parameter);
}

// Rows are marked after they change and read after they are taken, so no change is missed.
absl::StatusOr<Variable> Job::TakeChangedRows(int64_t trainer, const std::string& parameter) {
  RETURN_IF_ERROR(CheckRank(trainer));
  ASSIGN_OR_RETURN(const v1::Placement placement, adapter_.Locate(parameter));
  std::set<int64_t> unseen;
  {
    MutexLock lock(changed_mutex_);
    if (auto found = changed_.find(parameter); found != changed_.end()) {
      unseen.swap(found->second[trainer]);
    }
  }
  const LoDTensor ids = LoDTensor::FromVector(std::vector(unseen.begin(), unseen.end()));
  absl::StatusOr<LoDTensor> rows = adapter_.Lookup(parameter, ids, false);
  if (!rows.ok()) {
    MarkChanged(parameter, ids.span<int64_t>());
    return rows.status();
  }
  const v1::Value& shape = placement.shape();
  return SelectedRows::Wrap(
      ids.buffer(), placement.table() ? shape.height() : RowCount(DimsOf(shape)), *std::move(rows));
}

}  // namespace sluice::fluid
