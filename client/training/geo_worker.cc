#include "client/training/geo_worker.h"

#include "client/call/destination.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

absl::StatusOr<LoDTensor> CopyInto(const Buffer& memory, const LoDTensor& tensor) {
  RETURN_IF_ERROR(CopySettledBytes(memory, tensor.buffer()));
  ASSIGN_OR_RETURN(LoDTensor copy, LoDTensor::Wrap(tensor.dtype(), tensor.dims(), memory));
  RETURN_IF_ERROR(copy.SetLoD(tensor.lod()));
  return copy;
}

absl::StatusOr<LoDTensor> CopyToNewHostMemory(const LoDTensor& tensor) {
  ASSIGN_OR_RETURN(const Buffer memory, Buffer::Allocate(tensor.buffer().size()));
  return CopyInto(memory, tensor);
}

// A call may end, for example at its deadline, while its step still runs, and the user may then
// reuse the inputs. So the step works on copies, and the call cannot end while they are being made.
absl::Status CopyInputs(Operation& operation, Step& step) {
  const auto copying = std::make_shared<Mutex>();
  operation.AtEnd([copying](const absl::Status&) { const MutexLock wait(*copying); });
  const MutexLock lock(*copying);
  if (operation.ended()) return Cancelled("the call has ended");
  for (NamedVariable& gradient : step.gradients) {
    if (const auto* dense = std::get_if<LoDTensor>(&gradient.value)) {
      ASSIGN_OR_RETURN(gradient.value, CopyToNewHostMemory(*dense));
    } else if (const auto* sparse = std::get_if<SelectedRows>(&gradient.value)) {
      ASSIGN_OR_RETURN(LoDTensor values, CopyToNewHostMemory(sparse->value()));
      std::vector<int64_t> rows(sparse->rows().begin(), sparse->rows().end());
      ASSIGN_OR_RETURN(gradient.value, SelectedRows::Create(std::move(rows), 0, std::move(values)));
    }
  }
  for (RowLookup& lookup : step.reads.rows) {
    ASSIGN_OR_RETURN(lookup.ids, CopyToNewHostMemory(lookup.ids));
  }
  return absl::OkStatus();
}

// Puts the results into the user's scope. They are copied, since the user may write to them.
absl::Status DeliverCopies(const Scope& results, const Step& step) {
  const Destination destination = step.destination();
  std::vector<NamedVariable> ready;
  const auto copy_out = [&](const std::string& name, bool are_rows) -> absl::Status {
    ASSIGN_OR_RETURN(const LoDTensor value, results.Get<LoDTensor>(name));
    const absl::StatusOr<Buffer> memory =
        are_rows ? destination.ForRows(name, value.dims())
                 : destination.ForDense(name, value.dtype(), value.dims());
    RETURN_IF_ERROR(Annotate(memory.status(), "pull ", Quote(name)));
    ASSIGN_OR_RETURN(LoDTensor copy, CopyInto(*memory, value));
    ready.push_back({name, std::move(copy)});
    return absl::OkStatus();
  };
  for (const std::string& name : step.reads.parameters) RETURN_IF_ERROR(copy_out(name, false));
  for (const RowLookup& lookup : step.reads.rows) RETURN_IF_ERROR(copy_out(lookup.output, true));
  for (NamedVariable& result : ready) step.into.Set(result.name, std::move(result.value));
  return absl::OkStatus();
}

// Finds what would refuse the reads of a step, before its gradients change the copies.
absl::Status CheckReads(Operation& operation, const Step& step) {
  internal::ClientState& client = operation.client();
  RETURN_IF_ERROR(FetchLayouts(operation, ReadNames(step), /*wait=*/true));
  const Destination destination = step.destination();
  for (const std::string& name : step.reads.parameters) {
    const auto layout = client.FindLayout(name);
    if (layout->table()) {
      return InvalidArgument("pull ", Quote(name), ": it is a table; look up its rows by id");
    }
    if (!step.options.in_place) continue;
    const auto memory = destination.ForDense(name, DType::kFloat32, DimsOf(layout->shape()));
    RETURN_IF_ERROR(Annotate(memory.status(), "pull ", Quote(name)));
  }
  for (const RowLookup& lookup : step.reads.rows) {
    if (!step.never_replaces || !destination.Existing(lookup.output).ok()) continue;
    const Dims dims = {lookup.ids.numel(),
                       RowWidth(DimsOf(client.FindLayout(lookup.table)->shape()))};
    RETURN_IF_ERROR(Annotate(destination.ForRows(lookup.output, dims).status(), "look up ",
                             Quote(lookup.table)));
  }
  return absl::OkStatus();
}

}  // namespace

GeoWorker::GeoWorker(internal::ClientState& client)
    : client_(client),
      trainer_([this](Step step) { return RunOnServers(std::move(step)); },
               static_cast<int>(client.job.geo_steps()), static_cast<int>(client.job.trainers())) {}

void GeoWorker::Start(const OperationPtr& operation, Fence fence, Step step) {
  order_.Run(operation, std::move(fence), /*defer=*/true,
             [this, operation, shared = std::make_shared<Step>(std::move(step))] {
               current_ = operation;
               absl::Status status = Train(operation, *shared);
               current_ = nullptr;
               return status;
             });
}

absl::Status GeoWorker::Run(const char* verb, std::function<absl::Status(GeoTrainer&)> action) {
  const OperationPtr operation = Operation::Start(client_, verb, client_.StepTimeout());
  order_.Run(operation, Fence(nullptr), /*defer=*/true, [this, operation, run = std::move(action)] {
    RETURN_IF_ERROR(run(trainer_));
    operation->Succeed();
    return absl::OkStatus();
  });
  return Pending(operation).Wait();
}

absl::Status GeoWorker::Train(const OperationPtr& operation, Step& step) {
  RETURN_IF_ERROR(CopyInputs(*operation, step));
  if (step.pushes) RETURN_IF_ERROR(CheckReads(*operation, step));
  for (const NamedVariable& gradient : step.gradients) {
    const auto layout = client_.FindLayout(gradient.name);
    if (layout != nullptr) RETURN_IF_ERROR(trainer_.AdoptOptimizer(*layout));
  }
  ASSIGN_OR_RETURN(const Scope results, trainer_.Train(step));
  operation->Succeed([&](auto&) { return DeliverCopies(results, step); });
  return absl::OkStatus();
}

// A read is cancelled when the call that needs it ends. An exchange is not, since it also carries
// the changes of earlier steps.
absl::Status GeoWorker::RunOnServers(Step step) {
  const bool ends_with_call = !step.pushes && current_ != nullptr;
  if (ends_with_call) step.options.timeout = current_->remaining();
  step.skips_geo = true;
  const Pending pending = StartStep(client_, std::move(step));
  if (ends_with_call) current_->AtEnd([pending](const absl::Status&) { pending.Cancel(); });
  return pending.Wait();
}

}  // namespace sluice
