#include "trainer/learn/loop.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "core/status.h"
#include "trainer/learn/prefetcher.h"

namespace sluice::trainer {
namespace {

// Prints a line when an epoch ends, but not too often, and every so often within a long epoch.
class ProgressPrinter {
 public:
  ProgressPrinter(std::ostream* out, int64_t steps_per_epoch, int64_t steps)
      : out_(out), steps_per_epoch_(steps_per_epoch), steps_(steps) {}

  void Add(int64_t step, const StepInput& input, double loss_sum) {
    constexpr int64_t kEpochsAlwaysShown = 20;
    constexpr absl::Duration kInterval = absl::Seconds(2);
    if (++taken_ == 2) {
      started_ = last_step_;
      samples_ = 0;
    }
    last_step_ = Clock::now();
    samples_ += input.global_rows;
    loss_sum_ += loss_sum;
    for (const Feed& feed : input.feeds) loss_rows_ += feed.samples;

    const int64_t epoch = step / steps_per_epoch_ + 1;
    const bool epoch_ends = (step + 1) % steps_per_epoch_ == 0 && epoch <= kEpochsAlwaysShown;
    if (epoch_ends || step + 1 == steps_ || Since(printed_) > kInterval) Print(epoch, step + 1);
  }

  double samples_per_second() const {
    const double seconds = std::chrono::duration<double>(last_step_ - started_).count();
    return seconds > 0 ? static_cast<double>(samples_) / seconds : 0;
  }

 private:
  void Print(int64_t epoch, int64_t step) {
    if (out_ != nullptr) {
      *out_ << absl::StrFormat("epoch %d/%d  step %d/%d  loss %.4f  %.0f samples/s\n", epoch,
                               (steps_ - 1) / steps_per_epoch_ + 1, step, steps_,
                               loss_sum_ / std::max<double>(loss_rows_, 1), samples_per_second())
            << std::flush;
    }
    printed_ = last_step_;
    loss_sum_ = 0;
    loss_rows_ = 0;
  }

  std::ostream* const out_;
  const int64_t steps_per_epoch_;
  const int64_t steps_;

  Clock::time_point started_ = Clock::now();
  Clock::time_point last_step_ = started_;
  Clock::time_point printed_ = started_;
  int64_t taken_ = 0;
  int64_t samples_ = 0;
  // These cover this rank's rows since the last printed line.
  double loss_sum_ = 0;
  int64_t loss_rows_ = 0;
};

absl::StatusOr<std::vector<data::BatchReader>> OpenReaders(const data::Dataset& dataset,
                                                           const Job& job,
                                                           const LoopOptions& options) {
  const data::BatchOptions batches{
      .batch = options.batch, .rank = job.rank, .world = job.world, .seed = options.seed};
  std::vector<data::BatchReader> readers;
  for (int i = 0; i < options.readers; ++i) {
    ASSIGN_OR_RETURN(data::BatchReader reader, data::BatchReader::Create(dataset, batches));
    readers.push_back(std::move(reader));
  }
  return readers;
}

}  // namespace

absl::StatusOr<LoopResult> Train(Learner& learner, const data::Dataset& dataset,
                                 const LoopOptions& options) {
  ASSIGN_OR_RETURN(auto readers, OpenReaders(dataset, learner.setup().job, options));
  const int64_t per_epoch = readers.front().steps_per_epoch();
  if (options.epochs > INT64_MAX / per_epoch) return InvalidArgument("--epochs is too large");
  const int64_t steps = options.steps.value_or(options.epochs * per_epoch);
  const int64_t first_step = learner.steps();
  if (first_step > steps) {
    return FailedPrecondition("the job has taken ", first_step, " steps already, and --epochs or ",
                              "--steps asks for ", steps);
  }
  if (first_step > 0 && options.progress != nullptr) {
    *options.progress << "resuming after step " << first_step << '\n' << std::flush;
  }
  if (first_step == steps) return LoopResult{steps};

  Prefetcher inputs(std::move(readers), static_cast<int>(learner.setup().places.size()), first_step,
                    steps);
  ProgressPrinter progress(options.progress, per_epoch, steps);
  ASSIGN_OR_RETURN(StepInput input, inputs.Next());
  for (int64_t step = first_step; step < steps; ++step) {
    const bool last = step + 1 == steps;
    ASSIGN_OR_RETURN(StepInput next, last ? StepInput() : inputs.Next());
    const absl::StatusOr<double> loss = learner.Step(input, last ? nullptr : &next);
    if (!loss.ok()) return Annotate(loss.status(), "training step ", step + 1);
    if (!std::isfinite(*loss)) {
      return OutOfRange("training step ", step + 1, ": the loss is ", *loss, "; lower --lr");
    }
    progress.Add(step, input, *loss);
    if (!last) RETURN_IF_ERROR(learner.BetweenSteps());
    input = std::move(next);
  }
  return LoopResult{steps, progress.samples_per_second()};
}

}  // namespace sluice::trainer
