#include "server/training/training.h"

#include <cmath>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

bool Pushes(const v1::Train& train) { return train.gradients() > 0 || train.end_step(); }

absl::Status CheckLookup(const DeclaredParameter& target, const Variable& ids) {
  const auto* tensor = std::get_if<LoDTensor>(&ids);
  if (tensor == nullptr || tensor->dtype() != DType::kInt64) {
    return InvalidArgument("the ids must be an int64 tensor");
  }
  return target.CheckIds(tensor->span<int64_t>());
}

absl::StatusOr<DType> ReadType(const v1::Train& train) {
  if (!train.has_dtype()) return DType::kFloat32;
  ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(train.dtype()));
  if (params::IsTrainingFloat(dtype)) return dtype;
  return InvalidArgument("parameters cannot be read as ", NameOf(dtype));
}

}  // namespace

void Training::Declare(const CallPtr& call) {
  const absl::StatusOr<bool> done = DeclareOrJoin(call);
  if (done.ok() && !*done) return;
  call->Finish(Annotate(done.status(), "declare ", Quote(call->request.declare().name())));
}

absl::StatusOr<bool> Training::DeclareOrJoin(const CallPtr& call) {
  RETURN_IF_ERROR(steps_.failure());
  const v1::Declare& declaration = call->request.declare();
  const WaitQueue::Waiter waiter = {call, [this](const CallPtr& woken) { Declare(woken); },
                                    [](const Call& late) {
                                      return DeadlineExceeded("trainer 0 did not declare ",
                                                              Quote(late.request.declare().name()),
                                                              " in ", FormatSeconds(late.timeout));
                                    }};
  const bool creates = declaration.has_table() || !call->values.empty();
  absl::StatusOr<std::shared_ptr<DeclaredParameter>> found =
      store_.FindTrainable(declaration.name(), creates ? nullptr : &waiter);
  if (absl::IsNotFound(found.status())) {
    ASSIGN_OR_RETURN(std::shared_ptr<DeclaredParameter> created,
                     DeclaredParameter::Create(declaration, std::move(call->values),
                                               std::max(1, call->caller.server_count), budget_));
    found = store_.AddTrainable(std::move(created));
  }
  RETURN_IF_ERROR(found.status());
  if (*found == nullptr) return false;
  RETURN_IF_ERROR((*found)->CheckSame(declaration));
  if (declaration.table().admit_after() > 1) steps_.CountSightings();
  *call->reply.response.add_placements() = (*found)->Locate();
  return true;
}

void Training::Train(const CallPtr& call) {
  auto targets = std::make_shared<Targets>();
  const absl::StatusOr<bool> resolved = Resolve(call, *targets);
  if (!resolved.ok()) return call->Finish(resolved.status());
  if (!*resolved) return;
  auto read = [this, targets](const CallPtr& ready) { ready->Finish(Read(*ready, *targets)); };
  if (!Pushes(call->request.train())) return steps_.WhenReady(call, read);
  steps_.WhenReady(call, [this, targets, read](const CallPtr& ready) {
    if (absl::Status pushed = Push(*ready, *targets); !pushed.ok()) return ready->Finish(pushed);
    steps_.WhenReady(ready, read);
  });
}

absl::StatusOr<bool> Training::Resolve(const CallPtr& call, Targets& targets) {
  const v1::Train& train = call->request.train();
  const size_t values = call->values.size();
  if (train.gradients() > values) return InvalidArgument("the gradients are missing");
  if (train.samples() < 0) return InvalidArgument("a batch cannot have ", train.samples(), " rows");
  RETURN_IF_ERROR(ReadType(train).status());
  if (train.position().size() > 2 * kMaxPositionBytes) {
    return InvalidArgument("a position of ", train.position().size(), " bytes is too long");
  }
  for (size_t i = 0; i < values + train.pull_size(); ++i) {
    const std::string& name = i < values ? call->values[i].name : train.pull(i - values);
    const char* verb = i < train.gradients() ? "push " : i < values ? "look up " : "pull ";
    absl::StatusOr<std::shared_ptr<DeclaredParameter>> found = store_.FindTrainable(name);
    if (absl::IsNotFound(found.status())) {
      // Its declaration may have reached the other servers first.
      const WaitQueue::Waiter waiter = {call, [this](const CallPtr& woken) { Train(woken); },
                                        [name](const Call& late) {
                                          return DeadlineExceeded("nobody declared ", Quote(name),
                                                                  " in ",
                                                                  FormatSeconds(late.timeout));
                                        }};
      const bool waits = i >= train.gradients() || call->caller.server_count > 1;
      found = store_.FindTrainable(name, waits ? &waiter : nullptr);
    }
    if (!found.ok()) return Annotate(found.status(), verb, Quote(name));
    if (*found == nullptr) return false;
    const DeclaredParameter& target = *targets.emplace_back(*std::move(found));
    absl::Status status;
    if (i >= values && target.dense() == nullptr) {
      status = InvalidArgument("it is a table; look up its rows by id");
    } else if (i < values && i >= train.gradients()) {
      status = CheckLookup(target, call->values[i].value);
    }
    if (!status.ok()) return Annotate(status, verb, Quote(name));
  }
  return true;
}

absl::Status Training::Push(Call& call, const Targets& targets) {
  std::vector<Contribution> contributions;
  contributions.reserve(call.request.train().gradients());
  for (size_t i = 0; i < call.request.train().gradients(); ++i) {
    NamedVariable& gradient = call.values[i];
    const absl::Status status = targets[i]->parameter().CheckOn(gradient.value, &pool_);
    if (!status.ok()) return Annotate(status, "push ", Quote(gradient.name));
    contributions.push_back({targets[i], std::exchange(gradient.value, NcclId())});
  }
  return steps_.Push(call, std::move(contributions));
}

absl::Status Training::Read(Call& call, const Targets& targets) {
  const v1::Train& train = call.request.train();
  const DType dtype = *ReadType(train);
  Reply& reply = call.reply;
  const std::shared_lock one_step(weights_);
  reply.response.set_step(steps_.applied());
  for (int i = 0; i < train.pull_size(); ++i) {
    const DeclaredParameter& target = *targets[call.values.size() + i];
    reply.response.add_versions(target.version());
    ASSIGN_OR_RETURN(LoDTensor value, target.dense()->Read(dtype));
    reply.values.push_back({train.pull(i), std::move(value)});
  }
  for (size_t i = train.gradients(); i < call.values.size(); ++i) {
    const NamedVariable& ids = call.values[i];
    absl::StatusOr<LoDTensor> rows = targets[i]->parameter().Lookup(
        std::get<LoDTensor>(ids.value).span<int64_t>(), !train.read_only(), pool_);
    if (rows.ok()) rows = ConvertFloats(*rows, dtype);
    if (!rows.ok()) return Annotate(rows.status(), "look up ", Quote(ids.name));
    reply.response.add_versions(targets[i]->version());
    reply.values.push_back({ids.name, *std::move(rows)});
  }
  return absl::OkStatus();
}

absl::Status Training::SetLearningRate(const v1::SetLearningRate& request) {
  if (!std::isfinite(request.lr()) || request.lr() < 0) {
    return InvalidArgument("the learning rate must be finite and not negative, not ", request.lr());
  }
  Targets targets = request.names().empty() ? store_.Trainables() : Targets();
  for (const std::string& name : request.names()) {
    absl::StatusOr<std::shared_ptr<DeclaredParameter>> found = store_.FindTrainable(name);
    if (!found.ok()) return Annotate(found.status(), "set the learning rate of ", Quote(name));
    targets.push_back(*std::move(found));
  }
  const std::shared_lock between_steps(weights_);
  for (const auto& target : targets) target->parameter().SetLearningRate(request.lr());
  return absl::OkStatus();
}

}  // namespace sluice
