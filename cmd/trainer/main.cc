#include <cstdlib>
#include <iostream>

#include "cmd/flags/command.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/trainer/read_flags.h"
#include "sluice/communicator.h"
#include "sluice/server.h"
#include "trainer/learn/run.h"

namespace sluice::trainer {
namespace {

// Unlike a list flag, this splits nothing, because a path may hold commas and spaces.
void AddFiles(FlagSet& flags, const std::string& name, std::vector<std::string>* paths,
              const std::string& help) {
  const auto add = [paths](const Flag&, const std::string& path) {
    if (path.empty()) return InvalidArgument("the file's name is empty");
    paths->push_back(path);
    return absl::OkStatus();
  };
  flags.Custom(name, "FILE", "", help, add).arity = Flag::Arity::kMany;
}

class TrainerCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    AddFiles(flags, "--train", &options_.train,
             "A training file; repeat it for more (default: a generated click log)");
    AddFiles(flags, "--test", &options_.test, "A file to score; repeat it for more");
    data::AddReadFlags(flags, &options_.read);
    DefineModel(flags);
    DefinePlacement(flags);
    DefineCheckpoints(flags);
    DefineFiles(flags);
  }

  absl::Status Run(FlagSet& flags) override {
    if (flags.Given("--lr")) options_.lr = lr_;
    if (flags.Given("--embedding-dim")) options_.embedding_dim = embedding_dim_;
    if (flags.Given("--hidden")) options_.hidden = hidden_;
    RETURN_IF_ERROR(TakeCheckpointDefaults(flags));
    if (options_.share_gpu) PrepareProcessToShareGpu();
    StopRequest stop;
    absl::Status status = RunTrainer(options_, stop, std::cout);
    if (stop.signal() != 0 && absl::IsCancelled(status)) failure_status_ = 128 + stop.signal();
    return status;
  }

  int FailureStatus() const override { return failure_status_; }

 private:
  void DefineModel(FlagSet& flags) {
    flags
        .Add("--start-from", &options_.start_from,
             "Trains on from this file of --save, or from this checkpoint folder")
        .Takes("PATH");
    flags.Add("--embedding-dim", &embedding_dim_, "The size of an id's vector").AtLeast(1);
    flags.Add("--hidden", &hidden_, "The widths of the hidden layers (default: 64,32)").AtLeast(1);
    flags.Choice("--optimizer", &options_.optimizer,
                 {{"sgd", OptimizerKind::kSgd},
                  {"adagrad", OptimizerKind::kAdagrad},
                  {"adam", OptimizerKind::kAdam}},
                 "For every parameter");
    flags.Add("--lr", &lr_, "The learning rate (default: sgd 0.1, adagrad 0.03, adam 0.003)")
        .initial.clear();
    flags.Add("--epochs", &options_.epochs, "Passes over the training files").AtLeast(1);
    flags.Add("--steps", &options_.steps, "Steps to take, in place of --epochs").AtLeast(0);
    flags.Add("--batch", &options_.batch, "Rows for each trainer in each step").AtLeast(1);
    flags.Add("--seed", &options_.seed, "For the first weights and the order of the rows");
  }

  void DefinePlacement(FlagSet& flags) {
    flags.Choice("--strategy", &options_.strategy,
                 {{"ps", Strategy::kServers},
                  {"allreduce", Strategy::kAllReduce},
                  {"hybrid", Strategy::kHybrid}},
                 "Where the weights live (default: ps if there are servers, else allreduce)");
    flags.Choice("--device", &options_.cuda, {{"cpu", false}, {"cuda", true}}, "Where ops run");
    flags.Add("--replicas", &options_.replicas, "Replicas in this process; they split its batch")
        .AtLeast(1);
    flags.Add("--share-gpu", &options_.share_gpu, "Lets replicas share a GPU, to try things out");
    flags.Add("--threads", &options_.threads, "Threads that run ops (default: one for each device)")
        .AtLeast(1);
    flags.Add("--readers", &options_.readers, "Threads that parse rows (default: 1, more for cuda)")
        .AtLeast(1);
    AddClientFlags(flags, &options_.client);
    AddJobFlags(flags, &options_.job);
    flags.Add("--listen", &options_.listen, "Where to listen, if not at this rank's endpoint")
        .Takes("HOST:PORT");
    flags.Add("--interface", &options_.interface, "The interface or address that others reach");
    flags.Add("--insecure", &options_.insecure,
              "Lets trainers with no server meet beyond loopback without credentials");
  }

  void DefineCheckpoints(FlagSet& flags) {
    flags.Add("--checkpoint-dir", &options_.checkpoints.dir,
              "allreduce: the folder to save to and resume from (default: from the launcher)");
    flags
        .Add("--checkpoint-every", &options_.checkpoints.every,
             "allreduce, hybrid: steps between checkpoints; 0 saves only when training stops")
        .AtLeast(0);
    flags.Add("--checkpoint-keep", &options_.checkpoints.keep, "allreduce: checkpoints to keep")
        .AtLeast(1);
  }

  absl::Status TakeCheckpointDefaults(FlagSet& flags) {
    for (const auto& [flag, variable] : {std::pair("--checkpoint-keep", "SLUICE_CHECKPOINT_KEEP"),
                                         std::pair("--checkpoint-every", "SLUICE_CHECKPOINT_EVERY"),
                                         std::pair("--checkpoint-dir", "SLUICE_CHECKPOINT_DIR")}) {
      const char* value = std::getenv(variable);
      if (flags.Given(flag)) {
        options_.checkpoints.typed_flag = flag;
      } else if (value != nullptr && *value != '\0') {
        RETURN_IF_ERROR(Annotate(flags.Set(flag, value), variable));
      }
    }
    return absl::OkStatus();
  }

  void DefineFiles(FlagSet& flags) {
    flags.Add("--report", &options_.report, "Writes the scores here, as JSON").Takes("FILE");
    flags.Add("--save", &options_.save, "Writes the model here, as safetensors").Takes("FILE");
    flags.Add("--load", &options_.load, "Scores --test with this saved model, without training")
        .Takes("FILE");
    flags.Add("--predictions", &options_.predictions, "Writes each scored row's probability here")
        .Takes("FILE");
    flags.Add("--graph", &options_.graph, "Writes the graph of a step here, for Graphviz")
        .Takes("FILE");
    flags.Add("--trace", &options_.trace, "Writes rank 0's last steps here, for Perfetto")
        .Takes("FILE");
  }

  Options options_;
  double lr_ = 0;
  int64_t embedding_dim_ = kDefaultEmbeddingDim;
  std::vector<int64_t> hidden_;
  int failure_status_ = 1;
};

}  // namespace
}  // namespace sluice::trainer

int main(int argc, char** argv) {
  sluice::TuneProcessForTransfers();
  return sluice::RunProgram({"trainer", "Trains and scores a wide-and-deep binary classifier.",
                             std::make_shared<sluice::trainer::TrainerCommand>()},
                            argc, argv);
}
