#include "executor/runner.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "absl/time/clock.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::executor {

// An op's view of one place. Outputs are held back until the op ends, so that its inputs stay as
// they were even when it replaces them.
class Runner::Context final : public OpContext {
 public:
  Context(Runner& runner, Call& call, int op, int place)
      : runner_(runner),
        call_(call),
        replica_(runner.replicas_[place]),
        op_(op),
        place_(place),
        reads_(runner.graph_.reads()[op]),
        writes_(runner.graph_.writes()[op]),
        outputs_(writes_.size()) {}

  Place place() const override { return replica_.place(); }
  Stream stream() const override { return replica_.stream(op_); }
  int place_index() const override { return place_; }
  int place_count() const override { return static_cast<int>(runner_.replicas_.size()); }
  OpContext& On(int place_index) override;
  int64_t samples() const override { return replica_.samples(); }
  int64_t total_samples() const override { return runner_.total_samples_; }

  const Variable& input(int index) const override {
    return replica_.slot(reads_[Checked("input", index, reads_.size())].variable).value.value();
  }

  absl::StatusOr<LoDTensor> Allocate(int output, DType dtype, Dims dims) override {
    const int variable = writes_[Checked("output", output, writes_.size())].variable;
    Replica::Slot& slot = replica_.slot(variable);
    if (!Reads(variable)) slot.value.reset();
    ASSIGN_OR_RETURN(LoDTensor tensor, slot.memory.Allocate(dtype, std::move(dims), slot.place));
    outputs_[output] = tensor;
    return tensor;
  }

  void Set(int output, Variable value) override {
    outputs_[Checked("output", output, writes_.size())] = std::move(value);
  }

  std::function<void(const absl::Status&)> Defer(std::function<absl::Status()> then) override;

  absl::Status Begin() const { return replica_.BeforeOp(op_); }

  absl::Status Commit() {
    for (size_t i = 0; i < writes_.size(); ++i) {
      const int variable = writes_[i].variable;
      if (outputs_[i].has_value()) {
        replica_.slot(variable).value = std::move(outputs_[i]);
        continue;
      }
      const std::string_view name = runner_.graph_.variables()[variable].name;
      if (!Reads(variable) && !IsToken(name)) return Internal("it did not set ", Quote(name));
    }
    return replica_.AfterOp(op_);
  }

 private:
  // Returns `index` if it is in range. Otherwise it throws, and Call::Invoke makes that the op's
  // error.
  static int Checked(const char* what, int index, size_t count) {
    if (index >= 0 && index < count) return index;
    throw std::out_of_range(Cat("there is no ", what, " ", index, ": the op lists ", count));
  }

  bool Reads(int variable) const {
    return std::any_of(reads_.begin(), reads_.end(),
                       [&](Graph::Version read) { return read.variable == variable; });
  }

  Runner& runner_;
  Call& call_;
  Replica& replica_;
  const int op_;
  const int place_;
  const std::span<const Graph::Version> reads_;
  const std::span<const Graph::Version> writes_;
  absl::InlinedVector<std::optional<Variable>, 2> outputs_;
};

// One task from its start to its end, which may come after a wait.
class Runner::Call {
 public:
  Call(Runner& runner, Task task) : runner_(runner), task_(task), op_(runner.graph_.op(task.op)) {
    const int places = op_.joint ? static_cast<int>(runner.replicas_.size()) : 1;
    contexts_.reserve(places);
    for (int i = 0; i < places; ++i) contexts_.emplace_back(runner, *this, task.op, task.place + i);
  }

  void Start() {
    for (const Context& context : contexts_) status_.Update(context.Begin());
    Invoke([&] { return op_.run(contexts_.front()); });
  }

  void Continue() {
    if (runner_.trace_ != nullptr) {
      runner_.trace_->Add({op_.name, Cat("waits of op ", task_.op, " on place ", task_.place),
                           deferred_at_, absl::Now()});
    }
    deferred_ = false;
    status_.Update(answer_);
    const std::function<absl::Status()> then = std::exchange(then_, nullptr);
    if (then) Invoke(then);
  }

  bool deferred() const { return deferred_; }

  absl::Status Finish() {
    for (Context& context : contexts_) {
      if (status_.ok()) status_ = context.Commit();
    }
    if (status_.ok()) return status_;
    const bool one_of_many = !op_.joint && runner_.replicas_.size() > 1;
    return Annotate(status_, "op ", Quote(op_.name),
                    one_of_many ? Cat(" on place ", task_.place) : "");
  }

  OpContext& On(int place) {
    const int index = place - task_.place;
    if (index >= 0 && index < contexts_.size()) return contexts_[index];
    throw std::out_of_range(Cat("place ", place, " is not one of this op's"));
  }

  std::function<void(const absl::Status&)> Defer(std::function<absl::Status()> then) {
    if (std::exchange(deferred_, true)) throw std::logic_error("it is deferred already");
    then_ = std::move(then);
    if (runner_.trace_ != nullptr) deferred_at_ = absl::Now();
    return [answer = std::make_shared<Answer>(this)](const absl::Status& status) {
      answer->Give(status);
    };
  }

 private:
  // Resumes a call exactly once.
  class Answer {
   public:
    explicit Answer(Call* call) : call_(call) {}
    ~Answer() { Give(absl::InternalError("it was deferred and never answered")); }

    void Give(const absl::Status& status) {
      Call* call = call_.exchange(nullptr);
      if (call == nullptr) return;
      call->answer_ = status;
      call->runner_.scheduler_.Resume(call->task_);
    }

   private:
    std::atomic<Call*> call_;
  };

  template <typename Function>
  void Invoke(const Function& function) {
    if (!status_.ok()) return;
    const ScopedSpan span(runner_.trace_, op_.name);
    std::optional<gpu::DeviceGuard> guard;
    if (const Place place = contexts_.front().place(); place.is_cuda()) {
      status_ = guard.emplace(place.device).status();
    }
    try {
      if (status_.ok()) status_ = function();
    } catch (const std::exception& error) {
      status_ = Internal(error.what());
    } catch (...) {
      status_ = Internal("it threw an exception");
    }
  }

  Runner& runner_;
  const Task task_;
  const Op& op_;
  absl::InlinedVector<Context, 1> contexts_;
  absl::Status status_;

  bool deferred_ = false;
  absl::Time deferred_at_;
  std::function<absl::Status()> then_;
  absl::Status answer_;  // Written by whichever thread answers.
};

OpContext& Runner::Context::On(int place_index) { return call_.On(place_index); }

std::function<void(const absl::Status&)> Runner::Context::Defer(
    std::function<absl::Status()> then) {
  return call_.Defer(std::move(then));
}

Scope PlaceScope(const Scope& scope, int place) { return scope.Child(Cat("place_", place)); }

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(Program program, const Options& options) {
  ASSIGN_OR_RETURN(Graph graph, Graph::Build(std::move(program)));
  const int places = static_cast<int>(options.places.size());
  auto runner = std::make_unique<Runner>(std::move(graph), places, options.threads);
  for (int i = 0; i < places; ++i) {
    ASSIGN_OR_RETURN(Replica replica,
                     Replica::Create(runner->graph_, options.places[i],
                                     PlaceScope(options.scope, i), options.host_variables));
    runner->replicas_.push_back(std::move(replica));
  }
  return runner;
}

Runner::Runner(Graph graph, int places, int threads)
    : graph_(std::move(graph)),
      deferred_(static_cast<size_t>(graph_.size()) * places),
      scheduler_(graph_, places, threads, [this](Task task) { return Step(task); }) {}

Runner::~Runner() = default;

absl::Status Runner::Run(const std::vector<Feed>& feeds, int64_t total_samples) {
  total_samples_ = total_samples;
  {
    const ScopedSpan span(trace_, "feed");
    for (size_t i = 0; i < replicas_.size(); ++i) RETURN_IF_ERROR(replicas_[i].Load(feeds[i]));
  }
  return scheduler_.Run();
}

absl::Status Runner::Synchronize() {
  const ScopedSpan span(replicas_.front().place().is_cuda() ? trace_ : nullptr, "wait for GPUs");
  absl::Status status;
  for (const Replica& replica : replicas_) status.Update(replica.Synchronize());
  return status;
}

std::optional<absl::Status> Runner::Step(Task task) {
  std::unique_ptr<Call>& call = deferred_[task.op * replicas_.size() + task.place];
  if (call == nullptr) {
    call = std::make_unique<Call>(*this, task);
    call->Start();
  } else {
    call->Continue();
  }
  if (call->deferred()) return std::nullopt;
  return std::exchange(call, nullptr)->Finish();
}

}  // namespace sluice::executor
