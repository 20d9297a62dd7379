#include "trainer/learn/run.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "core/thread/thread_pool.h"
#include "trainer/learn/loop.h"
#include "trainer/learn/model_file.h"
#include "trainer/learn/position.h"
#include "trainer/learn/report.h"
#include "trainer/learn/starting_point.h"

namespace sluice::trainer {
namespace {

// Checks an output path before training starts, so that hours of work do not end at a file that
// cannot be written.
absl::Status CheckOutputPath(const std::string& path, const Options& options) {
  namespace fs = std::filesystem;
  if (path.empty()) return absl::OkStatus();
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return InvalidArgument("cannot write ", path, ": a folder");
  std::vector<std::string> inputs = {options.load, options.start_from};
  inputs.insert(inputs.end(), options.train.begin(), options.train.end());
  inputs.insert(inputs.end(), options.test.begin(), options.test.end());
  for (const std::string& input : inputs) {
    if (fs::is_regular_file(path, ignored) && fs::equivalent(path, input, ignored)) {
      return InvalidArgument("will not write over ", path, ", which is also an input");
    }
  }
  const fs::path checked =
      fs::exists(path, ignored) ? path : fs::absolute(path).parent_path().string();
  if (access(checked.c_str(), W_OK) == 0) return absl::OkStatus();
  return InvalidArgument("cannot write ", path, ": ", std::strerror(errno));
}

absl::Status CheckTrainerOptions(const Options& options, const Job& job) {
  if (!options.load.empty() && !options.train.empty()) {
    return InvalidArgument("--load scores a saved model, and does not go with --train; ",
                           "to train it further, give it to --start-from");
  }
  if (!options.start_from.empty() && options.train.empty()) {
    return InvalidArgument("--start-from needs data to train on: give --train");
  }
  if (!options.load.empty() && options.test.empty()) {
    return InvalidArgument("--load needs a file to score: give --test");
  }
  if (options.load.empty() && options.train.empty() && !options.test.empty()) {
    return InvalidArgument("--test needs a model: give --train or --load");
  }
  if (options.lr && !(std::isfinite(*options.lr) && *options.lr > 0)) {
    return InvalidArgument("--lr must be above 0");
  }
  if (job.rank != 0) return absl::OkStatus();
  for (const std::string* path :
       {&options.report, &options.save, &options.predictions, &options.graph, &options.trace}) {
    RETURN_IF_ERROR(CheckOutputPath(*path, options));
  }
  return absl::OkStatus();
}

// A host's trainers take its GPUs in turn.
absl::StatusOr<std::vector<Place>> ChoosePlaces(const Options& options, const Job& job) {
  std::vector<Place> places(options.replicas);
  if (!options.cuda) return places;
  const int gpus = GpuCount();
  if (gpus == 0) {
    return FailedPrecondition(
        "--device cuda: ", SLUICE_WITH_CUDA ? "no usable GPU was found" : "this build has no CUDA");
  }
  if (options.replicas > gpus && !options.share_gpu) {
    return FailedPrecondition("--replicas is ", options.replicas, " but there are ", gpus,
                              " GPUs; --share-gpu lets replicas share one");
  }
  for (int i = 0; i < options.replicas; ++i) {
    places[i] = Place::Cuda((job.local_rank * options.replicas + i) % gpus);
  }
  return places;
}

Optimizer ChooseOptimizer(const Options& options) {
  if (options.optimizer == OptimizerKind::kSgd) return Sgd{.lr = options.LearningRate()};
  if (options.optimizer == OptimizerKind::kAdam) return Adam{.lr = options.LearningRate()};
  return Adagrad{.lr = options.LearningRate()};
}

absl::Status CheckCheckpointOptions(const CheckpointOptions& options, Strategy strategy) {
  if (strategy == Strategy::kServers && !options.typed_flag.empty()) {
    return InvalidArgument("with --strategy ps the servers take the checkpoints: give ",
                           options.typed_flag, " to each pserver, or to `sluice launch`");
  }
  const bool needs_folder = options.every > 0 || !options.typed_flag.empty();
  if (strategy == Strategy::kAllReduce && needs_folder && options.dir.empty()) {
    return InvalidArgument("checkpoints need a folder: give --checkpoint-dir");
  }
  return absl::OkStatus();
}

absl::StatusOr<Setup> ChooseSetup(const Options& options, const Job& job) {
  const Strategy strategy =
      options.strategy.value_or(job.servers.empty() ? Strategy::kAllReduce : Strategy::kServers);
  if (strategy != Strategy::kAllReduce && job.servers.empty()) {
    return InvalidArgument("this --strategy needs pservers: give --servers, or run under ",
                           "`sluice launch --servers N`");
  }
  RETURN_IF_ERROR(CheckCheckpointOptions(options.checkpoints, strategy));
  ASSIGN_OR_RETURN(std::vector<Place> places, ChoosePlaces(options, job));
  // The model's ops are short, and waking a thread takes as long as one of them. So each place gets
  // one thread, and one more waits in the collectives.
  const bool collectives = strategy != Strategy::kServers && job.world > 1;
  return Setup{.strategy = strategy,
               .optimizer = ChooseOptimizer(options),
               .places = std::move(places),
               .threads = options.threads.value_or(options.replicas + (collectives ? 1 : 0)),
               .job = job,
               .client = options.client,
               .share_gpu = options.share_gpu,
               .listen = options.listen,
               .interface = options.interface,
               .insecure = options.insecure,
               .checkpoints = options.checkpoints};
}

LoopOptions ChooseLoop(const Options& options, std::ostream* progress) {
  const int readers = options.cuda ? std::clamp(CoreCount() - 4, 1, 12) : 1;
  return {.batch = options.batch,
          .seed = options.seed,
          .epochs = options.epochs,
          .steps = options.steps,
          .readers = options.readers.value_or(readers),
          .progress = progress};
}

absl::Status ScoreAndReport(const Options& options, const Model& model,
                            const data::Dataset& dataset, Place place, Report report,
                            std::ostream& out) {
  if (!options.save.empty()) RETURN_IF_ERROR(SaveModel(model, options.save));
  ASSIGN_OR_RETURN(std::vector<Prediction> predictions, Predict(model, dataset, place));
  if (!options.predictions.empty()) {
    std::string lines;
    for (const Prediction& one : predictions)
      absl::StrAppendFormat(&lines, "%.7g\n", ProbabilityOf(one));
    RETURN_IF_ERROR(WriteText(options.predictions, std::move(lines)));
  }
  if (dataset.has_labels()) report.metrics = Measure(std::move(predictions));
  report.scored_file = dataset.name();
  report.weights_digest = Digest(model);
  out << Summarize(report) << '\n' << std::flush;
  return options.report.empty() ? absl::OkStatus() : WriteText(options.report, ToJson(report));
}

absl::Status ScoreSavedModel(const Options& options, const Job& job, std::ostream& out) {
  if (job.rank != 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<Place> places, ChoosePlaces(options, job));
  ASSIGN_OR_RETURN(const Model model, LoadModel(options.load));
  const data::Labels labels =
      options.predictions.empty() ? data::Labels::kRequired : data::Labels::kOptional;
  ASSIGN_OR_RETURN(
      const data::Dataset test,
      data::Dataset::OpenLike(model.architecture.schema, options.test, options.read, labels));
  out << test.Describe() << '\n';
  return ScoreAndReport(options, model, test, places.front(), {.test_rows = test.rows()}, out);
}

// From wherever the job stands to the last file that rank 0 writes.
absl::Status TrainAndScore(const Options& options, const StartingPoint& start, Learner& learner,
                           std::ostream& out) {
  RETURN_IF_ERROR(learner.Join());
  const bool first = learner.setup().job.rank == 0;
  ParallelExecutor& executor = learner.executor();
  if (first && !options.graph.empty()) {
    RETURN_IF_ERROR(WriteText(options.graph, executor.ToGraphviz()));
  }
  const bool traces = first && !options.trace.empty();
  if (traces) executor.StartTrace();
  ASSIGN_OR_RETURN(const LoopResult result,
                   Train(learner, start.train, ChooseLoop(options, first ? &out : nullptr)));
  if (traces) RETURN_IF_ERROR(WriteText(options.trace, executor.StopTrace()));
  ASSIGN_OR_RETURN(const std::optional<Model> model, learner.Finish());
  if (model.has_value()) {
    if (!start.test) out << "no --test file, so the score is on the training rows\n";
    RETURN_IF_ERROR(ScoreAndReport(options, *model, start.test.value_or(start.train),
                                   learner.setup().places.front(),
                                   {.train_rows = start.train.rows(),
                                    .test_rows = start.test ? start.test->rows() : 0,
                                    .steps = result.steps,
                                    .samples_per_second = result.samples_per_second},
                                   out));
  }
  return learner.Leave();
}

// Starts over with a new learner whenever the job returns to a checkpoint.
absl::Status TrainThroughCrashes(const Options& options, const Setup& setup,
                                 const StartingPoint& start, StopRequest& stop, std::ostream& out) {
  constexpr int kMostTriesWithoutAStep = 10;
  for (int tries = 0;; ++tries) {
    absl::SleepFor(tries * absl::Milliseconds(20));
    Learner learner(setup, start.model, stop);
    absl::Status status = learner.Diagnose(TrainAndScore(options, start, learner, out));
    if (learner.has_stepped()) tries = 0;
    if (!absl::IsAborted(status) || stop.signal() != 0 || tries == kMostTriesWithoutAStep) {
      return status;
    }
    stop.SetGrace(absl::ZeroDuration());
    LogWarning(Cat(status.message(), "; joining the job again"));
  }
}

}  // namespace

absl::Status RunTrainer(const Options& options, StopRequest& stop, std::ostream& out) {
  JobOptions given = options.job;
  given.servers = options.client.servers;
  ASSIGN_OR_RETURN(const Job job, FindJob(given));
  RETURN_IF_ERROR(CheckTrainerOptions(options, job));
  if (!options.load.empty()) return ScoreSavedModel(options, job, out);

  ASSIGN_OR_RETURN(Setup setup, ChooseSetup(options, job));
  ASSIGN_OR_RETURN(const StartingPoint start, StartingPoint::Open(options, job.rank == 0));
  if (job.rank == 0) {
    if (options.train.empty()) out << "no --train file, so the data is generated\n";
    if (!options.start_from.empty()) {
      out << "starting from " << options.start_from << ": weights " << start.earlier_digest << '\n';
    }
    out << start.train.Describe() << '\n';
    if (start.test) out << start.test->Describe() << '\n';
    out << std::flush;
  }
  setup.settings = DescribeSettings(options, setup.strategy, job.world, start);
  setup.starts_trained = !options.start_from.empty();
  return TrainThroughCrashes(options, setup, start, stop, out);
}

}  // namespace sluice::trainer
