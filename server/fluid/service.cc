#include "server/fluid/service.h"

#include <algorithm>
#include <array>

#include "core/status.h"
#include "core/text.h"
#include "serde/fluid_names.h"
#include "serde/message.h"
#include "server/fluid/disk.h"
#include "server/fluid/engine_adapter.h"
#include "server/fluid/job.h"
#include "server/fluid/optimizer_state.h"

namespace sluice {
namespace {

using fluid::StatusCallback;
using Signal = fluid::Phases::Signal;

constexpr char kReadersSuffix[] = "@READERS";

absl::Status CheckPlainDType(const std::string& name, DType dtype) {
  if (dtype <= DType::kFloat64) return absl::OkStatus();
  return FailedPrecondition(Quote(name), " is ", NameOf(dtype),
                            ", which sendrecv.VariableMessage lacks; use Sluice's own client");
}

absl::Status CheckPlainValue(const std::string& name, const Variable& value) {
  if (const auto* dense = std::get_if<LoDTensor>(&value)) {
    return CheckPlainDType(name, dense->dtype());
  }
  const auto* sparse = std::get_if<SelectedRows>(&value);
  return sparse != nullptr ? CheckPlainDType(name, sparse->value().dtype()) : absl::OkStatus();
}

// Replies with an empty message, which is a VoidMessage and a VariableMessage alike.
StatusCallback Acknowledge(FluidService::Done done) {
  return [done = std::move(done)](const absl::Status& status) {
    status.ok() ? done(Encode({})) : done(status);
  };
}

absl::StatusOr<grpc::ByteBuffer> ReplyWith(const MessageHeader& request, const std::string& name,
                                           const absl::StatusOr<Variable>& value) {
  RETURN_IF_ERROR(value.status());
  RETURN_IF_ERROR(CheckPlainValue(name, *value));
  return Encode({request.output_name.empty() ? name : request.output_name}, *value);
}

// Early enough for the reason to reach the client before its own deadline does.
Deadline SlightlyBefore(Deadline deadline) {
  const absl::Duration left = Until(deadline);
  return After(left - std::min(left / 4, absl::Seconds(1)));
}

}  // namespace

class FluidService::Handlers {
 public:
  struct PlainCall {
    const MessageHeader& header() const { return fields.header; }

    MessageFields fields;
    bool read_only = false;
    Deadline deadline;
    FluidService::Done done;
  };

  struct Method {
    const char* name;
    void (Handlers::*handle)(const PlainCall&);
    bool only_reads;
  };
  static const std::array<Method, 8> kMethods;

  explicit Handlers(Engine& engine)
      : budget_(engine.budget()),
        adapter_(engine),
        job_(adapter_, engine.timer()),
        trace_(engine.telemetry().trace()),
        disk_(engine.options(), trace_) {}

  void Dispatch(const Method& method, PlainCall call) {
    const MessageHeader& header = call.header();
    // A fetch barrier is sent as a read, but moves the job on.
    if (call.read_only && (!method.only_reads || header.name == fluid::kFetchBarrier)) {
      return call.done(PermissionDenied("this token may only read"));
    }
    if (!call.read_only && header.profile == 1) disk_.StartTrace();
    if (!call.read_only && header.profile == 2) disk_.StopTrace();
    if (trace_.leased()) {
      call.done = [this, name = method.name, began = Clock::now(),
                   track = Cat("trainer ", header.trainer_id, ": ", Quote(header.name)),
                   done = std::move(call.done)](auto reply) {
        if (trace_.leased()) trace_.AddSince(began, name, track);
        done(std::move(reply));
      };
    }
    const bool yields = method.only_reads && (call.read_only || adapter_.options().trainers == 0);
    const MemoryBudget::Spending spending({.yields = yields});
    (this->*method.handle)(call);
  }

  void Drain() { job_.Close(Unavailable("the server is stopping")); }

 private:
  void Send(const PlainCall& call) {
    const MessageHeader& header = call.header();
    const StatusCallback done = Acknowledge(call.done);
    if (header.name == fluid::kBatchBarrier) {
      return job_.Pass(Signal::kBatchBarrier, call.deadline, done);
    }
    if (header.name == fluid::kComplete) {
      return job_.Complete(header.trainer_id, call.deadline, done);
    }
    absl::StatusOr<Variable> value = ValueOf(call);
    if (!value.ok()) return done(value.status());
    const ServerOptions& options = adapter_.options();
    const auto gradient = fluid::ParseGradientName(header.name, options.mode == Mode::kGeo);
    if (options.trainers > 0 && gradient.has_value()) {
      return job_.Send(header.trainer_id, *gradient, *std::move(value), done);
    }
    done(adapter_.Put(header.name, *std::move(value)));
  }

  void Get(const PlainCall& call) {
    const MessageHeader& header = call.header();
    if (header.name == fluid::kFetchBarrier) {
      return job_.Pass(Signal::kFetchBarrier, call.deadline, Acknowledge(call.done));
    }
    const absl::StatusOr<v1::Placement> placement = adapter_.Locate(header.name);
    if (!placement.ok() || !placement->trainable()) return ThenGet(call)(placement.status());
    if (!header.table_name.empty() && !call.read_only && job_.PullsChangedRows(header.name)) {
      return call.done(
          ReplyWith(header, header.name, job_.TakeChangedRows(header.trainer_id, header.name)));
    }
    job_.Pass(Signal::kRead, call.deadline, ThenGet(call));
  }

  void GetNoBarrier(const PlainCall& call) {
    std::string name = call.header().name;
    if (name.ends_with(fluid::kWithoutBarrier)) {
      name.resize(name.size() - fluid::kWithoutBarrier.size());
    }
    call.done(ReplyWith(call.header(), name, fluid::GetVariableOrState(adapter_, name)));
  }

  void Prefetch(const PlainCall& call) {
    call.done(ReplyWith(call.header(), call.header().name, RowsFor(call)));
  }

  void Checkpoint(const PlainCall& call) {
    const StatusCallback done = Acknowledge(call.done);
    if (absl::Status status = StartSave(call, done); !status.ok()) done(status);
  }

  void Notify(const PlainCall& call) { Acknowledge(call.done)(CountSteps(call)); }

  void GetMonomer(const PlainCall& call) {
    adapter_.Await(call.header().name, call.deadline, ThenGet(call));
  }

  // Each reader puts a variable, so its version is the count, and the owner can wait for it.
  void MonomerBarrier(const PlainCall& call) {
    adapter_.Await(call.header().name, call.deadline,
                   [this, counter = call.header().name + kReadersSuffix,
                    done = Acknowledge(call.done)](const absl::Status& status) {
                     done(status.ok() ? adapter_.Put(counter, LoDTensor()) : status);
                   });
  }

  StatusCallback ThenGet(const PlainCall& call) {
    return [this, header = call.header(), done = call.done](const absl::Status& status) {
      status.ok() ? done(ReplyWith(header, header.name, adapter_.Get(header.name))) : done(status);
    };
  }

  absl::StatusOr<Variable> ValueOf(const PlainCall& call) {
    ASSIGN_OR_RETURN(Variable value, ReadVariable(call.fields, budget_));
    RETURN_IF_ERROR(CheckPlainValue(call.header().name, value));
    return value;
  }

  absl::StatusOr<LoDTensor> Int64sOf(const PlainCall& call) {
    ASSIGN_OR_RETURN(const Variable value, ValueOf(call));
    const auto* tensor = std::get_if<LoDTensor>(&value);
    if (tensor != nullptr && tensor->dtype() == DType::kInt64) return *tensor;
    return InvalidArgument(Quote(call.header().name), " must be an int64 tensor");
  }

  absl::StatusOr<std::string> TableOf(const PlainCall& call) {
    if (call.header().table_name.empty()) return adapter_.OnlyTable();
    return call.header().table_name;
  }

  absl::StatusOr<Variable> RowsFor(const PlainCall& call) {
    ASSIGN_OR_RETURN(const LoDTensor ids, Int64sOf(call));
    ASSIGN_OR_RETURN(const std::string table, TableOf(call));
    return adapter_.Lookup(table, ids, !call.read_only);
  }

  absl::Status StartSave(const PlainCall& call, const StatusCallback& done) {
    ASSIGN_OR_RETURN(std::string path, disk_.Confine(call.header().output_name));
    ASSIGN_OR_RETURN(const std::string table, TableOf(call));
    ASSIGN_OR_RETURN(Variable value, adapter_.GetLocal(table));
    disk_.Save(std::move(path), {table, std::move(value)}, done);
    return absl::OkStatus();
  }

  absl::Status CountSteps(const PlainCall& call) {
    ASSIGN_OR_RETURN(const LoDTensor steps, Int64sOf(call));
    if (!call.header().name.starts_with(fluid::kStepCounter) || steps.numel() != 1) {
      return InvalidArgument("DistributeNotify takes one number named ", fluid::kStepCounter);
    }
    return job_.CountSteps(steps.span<int64_t>()[0]);
  }

  const MemoryBudget budget_;
  fluid::EngineAdapter adapter_;
  fluid::Job job_;
  TraceRecorder& trace_;
  fluid::Disk disk_;
};

const std::array<FluidService::Handlers::Method, 8> FluidService::Handlers::kMethods = {{
    {"SendVariable", &Handlers::Send, false},
    {"GetVariable", &Handlers::Get, true},
    {"GetVariableNoBarrier", &Handlers::GetNoBarrier, true},
    {"PrefetchVariable", &Handlers::Prefetch, true},
    {"CheckpointNotify", &Handlers::Checkpoint, false},
    {"DistributeNotify", &Handlers::Notify, false},
    {"GetMonomerVariable", &Handlers::GetMonomer, true},
    {"GetMonomerBarrier", &Handlers::MonomerBarrier, false},
}};

std::vector<std::string> FluidService::Methods() {
  std::vector<std::string> names;
  names.reserve(Handlers::kMethods.size());
  for (const Handlers::Method& method : Handlers::kMethods) names.emplace_back(method.name);
  return names;
}

bool FluidService::OnlyReads(const std::string& method) {
  return std::any_of(
      Handlers::kMethods.begin(), Handlers::kMethods.end(),
      [&](const Handlers::Method& known) { return known.only_reads && method == known.name; });
}

FluidService::FluidService(Engine& engine)
    : workers_(engine.workers()), handlers_(std::make_unique<Handlers>(engine)) {}

FluidService::~FluidService() = default;

void FluidService::Handle(const std::string& method, const grpc::ByteBuffer& request,
                          const Caller& caller, Deadline deadline, Done done) {
  // Each of Fluid's calls may copy a whole variable, or complete a step.
  workers_.Post({Work::kUnbounded, true}, [=, this, done = std::move(done)]() mutable {
    Serve(method, request, caller, deadline, std::move(done));
  });
}

void FluidService::Serve(const std::string& method, const grpc::ByteBuffer& request,
                         const Caller& caller, Deadline deadline, Done done) {
  absl::StatusOr<MessageFields> fields = ParseMessage(request);
  if (!fields.ok()) return done(fields.status());
  for (const Handlers::Method& known : Handlers::kMethods) {
    if (method != known.name) continue;
    return handlers_->Dispatch(
        known, {*std::move(fields), caller.read_only, SlightlyBefore(deadline), std::move(done)});
  }
  done(Unimplemented("there is no method ", Quote(method)));
}

void FluidService::Drain() { handlers_->Drain(); }

}  // namespace sluice
