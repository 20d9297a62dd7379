#include "sluice/executor.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/thread_pool.h"
#include "executor/all_reduce.h"
#include "executor/collectives.h"
#include "executor/runner.h"

namespace sluice {
namespace {

using executor::Collectives;
using executor::PlaceScope;
using executor::Replica;
using executor::Runner;

absl::Status CheckExecutorOptions(const ExecutorOptions& options) {
  if (options.places.empty()) return InvalidArgument("an executor needs at least one place");
  if (options.threads < 0) return InvalidArgument("threads is ", options.threads);
  for (const Place place : options.places) {
    if (place.is_cuda() != options.places.front().is_cuda()) {
      return InvalidArgument("the places of one executor must be all CPU or all GPU; give each ",
                             "kind its own process and join them with a communicator");
    }
    if (place.is_cuda() && (place.device < 0 || place.device >= GpuCount())) {
      return FailedPrecondition("GPU ", place.device, " was asked for, but this process has ",
                                GpuCount(), " usable GPUs");
    }
  }
  return absl::OkStatus();
}

Runner::Options RunnerOptions(const ExecutorOptions& options) {
  // There is at least one thread more than places, so that a collective that blocks still leaves
  // each place a thread.
  const int threads = std::max(CoreCount(), static_cast<int>(options.places.size()) + 1);
  return {options.places, options.scope, options.host_variables,
          options.threads > 0 ? options.threads : threads};
}

// Runs the start-up program on the first place, and returns the names that it wrote.
absl::StatusOr<std::vector<std::string>> RunStartup(ExecutorOptions& options) {
  std::vector<std::string> written;
  if (options.startup.empty()) return written;
  Runner::Options first = RunnerOptions(options);
  first.places.resize(1);
  ASSIGN_OR_RETURN(auto runner, Runner::Create(std::move(options.startup), first));
  absl::Status status = runner->Run({Feed()}, 1);
  status.Update(runner->Synchronize());
  RETURN_IF_ERROR(status);
  runner->replicas().front().Store(true);
  for (const auto& variable : runner->graph().variables()) {
    if (variable.writes > 0 && !executor::IsToken(variable.name))
      written.emplace_back(variable.name);
  }
  return written;
}

// Gives each place its own copy of what the first one sees under `name`.
absl::Status Replicate(const ExecutorOptions& options, const std::string& name) {
  const auto& pinned = options.host_variables;
  const bool on_host = std::find(pinned.begin(), pinned.end(), name) != pinned.end();
  ASSIGN_OR_RETURN(const Variable value, PlaceScope(options.scope, 0).Find(name));
  for (int i = 0; i < options.places.size(); ++i) {
    const Place place = on_host ? Place::Host() : options.places[i];
    ASSIGN_OR_RETURN(Variable copy, executor::CopyVariable(value, place, nullptr));
    PlaceScope(options.scope, i).Set(name, std::move(copy));
  }
  return absl::OkStatus();
}

// Returns the parameter's size in bytes.
absl::StatusOr<size_t> BroadcastParameter(const ExecutorOptions& options, const std::string& name,
                                          Collectives* collectives) {
  std::vector<LoDTensor> copies(options.places.size());
  for (int i = 0; i < copies.size(); ++i) {
    ASSIGN_OR_RETURN(copies[i], PlaceScope(options.scope, i).Get<LoDTensor>(name));
  }
  if (collectives != nullptr && collectives->world() > 1) {
    RETURN_IF_ERROR(collectives->Broadcast(copies));
    RETURN_IF_ERROR(collectives->Synchronize());
  }
  return copies.front().buffer().size();
}

absl::StatusOr<executor::GradientSizes> SetUpVariables(ExecutorOptions& options,
                                                       Collectives* collectives) {
  absl::StatusOr<std::vector<std::string>> written = RunStartup(options);
  if (!written.ok()) return Annotate(written.status(), "start-up");
  for (const std::string& name : *written) RETURN_IF_ERROR(Replicate(options, name));
  std::sort(written->begin(), written->end());

  executor::GradientSizes sizes;
  for (const std::string& name : options.parameters) {
    if (!PlaceScope(options.scope, 0).Find(name).ok()) {
      return NotFound("parameter ", Quote(name),
                      " is neither written at start-up nor in the scope");
    }
    if (!std::binary_search(written->begin(), written->end(), name)) {
      RETURN_IF_ERROR(Replicate(options, name));
    }
    const absl::StatusOr<size_t> bytes = BroadcastParameter(options, name, collectives);
    if (!bytes.ok()) return Annotate(bytes.status(), "parameter ", Quote(name));
    sizes[GradientOf(name)] = *bytes;
  }
  for (const std::string& name : options.tables) sizes[GradientOf(name)] = std::nullopt;
  return sizes;
}

absl::Status WriteShare(OpContext& context) {
  const auto total = static_cast<double>(context.total_samples());
  auto share = static_cast<float>(total > 0 ? static_cast<double>(context.samples()) / total : 0);
  ASSIGN_OR_RETURN(const LoDTensor out, context.Allocate(0, DType::kFloat32, {1}));
  return executor::QueueCopy(out.buffer(), Buffer(&share, sizeof(share), Place::Host(), nullptr),
                             context.stream());
}

absl::Status InsertLossScale(Program& program, const std::string& loss) {
  const auto written = [&](const std::string& name) {
    return std::any_of(program.begin(), program.end(), [&](const Op& op) {
      return std::find(op.outputs.begin(), op.outputs.end(), name) != op.outputs.end();
    });
  };
  if (!written(loss)) return NotFound("no op writes the loss ", Quote(loss));
  program.insert(program.begin(),
                 {.name = "scale loss gradient", .outputs = {GradientOf(loss)}, .run = WriteShare});
  return absl::OkStatus();
}

}  // namespace

struct internal::ExecutorState {
  static absl::StatusOr<ParallelExecutor> Create(ExecutorOptions options,
                                                 std::unique_ptr<Collectives> collectives) {
    ASSIGN_OR_RETURN(const executor::GradientSizes sizes,
                     SetUpVariables(options, collectives.get()));
    Program program = std::move(options.program);
    if (!options.loss.empty()) RETURN_IF_ERROR(InsertLossScale(program, options.loss));
    if (collectives != nullptr) {
      program = InsertAllReduces(std::move(program), sizes, options.bucket_bytes, *collectives);
    }
    auto state = std::make_unique<ExecutorState>();
    state->scope = options.scope;
    state->collectives = std::move(collectives);
    ASSIGN_OR_RETURN(state->runner, Runner::Create(std::move(program), RunnerOptions(options)));
    state->counts.resize(options.places.size());
    return ParallelExecutor(std::move(state));
  }

  absl::Status CheckRun(const std::vector<Feed>& feeds, const std::vector<std::string>& fetches) {
    if (feeds.size() != runner->replicas().size()) {
      return InvalidArgument(feeds.size(), " feeds for ", runner->replicas().size(),
                             " places; SplitBatch makes one for each");
    }
    for (const std::string& name : fetches) {
      if (!runner->replicas().front().CanFetch(name)) {
        return NotFound("fetch ", Quote(name), " is neither in the program nor in the scope");
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> TotalSamples(const std::vector<Feed>& feeds, const RunOptions& options) {
    int64_t local = 0;
    for (const Feed& feed : feeds) {
      if (feed.samples < 0) return InvalidArgument("a feed has ", feed.samples, " samples");
      local += feed.samples;
    }
    if (options.total_samples.value_or(local) < local) {
      return InvalidArgument("total_samples is ", *options.total_samples,
                             " but this process alone has ", local);
    }
    if (options.total_samples.has_value()) return *options.total_samples;
    return collectives == nullptr || collectives->world() == 1 ? local : SumSamples(feeds);
  }

  absl::StatusOr<int64_t> SumSamples(const std::vector<Feed>& feeds) {
    std::vector<LoDTensor> tensors(feeds.size());
    for (size_t i = 0; i < feeds.size(); ++i) {
      const Place place = runner->replicas()[i].place();
      ASSIGN_OR_RETURN(tensors[i], counts[i].Allocate(DType::kInt64, {1}, place));
      const LoDTensor count = LoDTensor::FromVector<int64_t>({feeds[i].samples});
      RETURN_IF_ERROR(executor::QueueCopy(tensors[i].buffer(), count.buffer(), nullptr));
    }
    RETURN_IF_ERROR(collectives->Sum(tensors, std::vector<Stream>(feeds.size())));
    RETURN_IF_ERROR(collectives->Synchronize());
    ASSIGN_OR_RETURN(const LoDTensor total, tensors.front().CopyTo(Place::Host()));
    return total.span<int64_t>()[0];
  }

  absl::StatusOr<std::vector<std::vector<Variable>>> Fetch(const std::vector<std::string>& names) {
    std::vector<std::vector<Variable>> fetched(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      for (const Replica& replica : runner->replicas()) {
        ASSIGN_OR_RETURN(fetched[i].emplace_back(), replica.Fetch(names[i]));
      }
    }
    return fetched;
  }

  Scope scope;
  std::unique_ptr<Collectives> collectives;
  std::vector<executor::Recycler> counts;
  TraceRecorder trace;
  std::unique_ptr<Runner> runner;
};

absl::StatusOr<ParallelExecutor> executor::CreateWithCollectives(
    ExecutorOptions options, std::unique_ptr<Collectives> collectives) {
  return internal::ExecutorState::Create(std::move(options), std::move(collectives));
}

absl::StatusOr<ParallelExecutor> ParallelExecutor::Create(ExecutorOptions options) {
  RETURN_IF_ERROR(CheckExecutorOptions(options));
  ASSIGN_OR_RETURN(std::unique_ptr<Collectives> collectives, executor::MakeCollectives(options));
  return executor::CreateWithCollectives(std::move(options), std::move(collectives));
}

ParallelExecutor::ParallelExecutor(std::unique_ptr<internal::ExecutorState> state)
    : state_(std::move(state)) {}
ParallelExecutor::ParallelExecutor(ParallelExecutor&&) noexcept = default;
ParallelExecutor& ParallelExecutor::operator=(ParallelExecutor&&) noexcept = default;
ParallelExecutor::~ParallelExecutor() = default;

absl::StatusOr<std::vector<std::vector<Variable>>> ParallelExecutor::Run(
    const std::vector<Feed>& feeds, const std::vector<std::string>& fetches,
    const RunOptions& options) {
  Runner& runner = *state_->runner;
  if (feeds.empty()) return Run(std::vector<Feed>(runner.replicas().size()), fetches, options);
  RETURN_IF_ERROR(state_->CheckRun(feeds, fetches));
  ASSIGN_OR_RETURN(const int64_t total, state_->TotalSamples(feeds, options));
  absl::Status status = runner.Run(feeds, total);
  // The collectives are awaited before the streams. Their wait has a deadline, and ends the kernels
  // that a lost rank would stall.
  if (state_->collectives != nullptr) status.Update(state_->collectives->Synchronize());
  status.Update(runner.Synchronize());
  RETURN_IF_ERROR(status);
  for (const Replica& replica : runner.replicas()) replica.Store(false);
  return state_->Fetch(fetches);
}

Scope ParallelExecutor::scope(int place_index) const {
  return PlaceScope(state_->scope, place_index);
}

std::string ParallelExecutor::ToGraphviz() const {
  return state_->runner->graph().ToGraphviz(static_cast<int>(state_->runner->replicas().size()));
}

void ParallelExecutor::StartTrace() { state_->runner->set_trace(&state_->trace); }

std::string ParallelExecutor::StopTrace() {
  state_->runner->set_trace(nullptr);
  return ToChromeJson({{"executor", state_->trace.Take()}});
}

}  // namespace sluice
