#include "server/fluid/engine_adapter.h"

#include <algorithm>
#include <future>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::fluid {
namespace {

v1::Request GetRequest(const std::string& name, bool placements_only) {
  v1::Request request;
  request.mutable_get()->add_names(name);
  request.mutable_get()->set_placements_only(placements_only);
  return request;
}

void SetTimeout(v1::Request& request, absl::Duration timeout) {
  request.set_timeout_ms(std::max<int64_t>(1, absl::ToInt64Milliseconds(timeout)));
}

ReplyCallback StatusOnly(StatusCallback done) {
  return [done = std::move(done)](const Reply& reply) { done(reply.status); };
}

absl::Status NotWhole(const v1::Placement& placement) {
  const std::string name = Quote(placement.shape().name());
  if (placement.table()) {
    return FailedPrecondition(name, " is a table; read its rows with PrefetchVariable");
  }
  return FailedPrecondition(name, " is split into ", placement.parts(),
                            " parts over the servers, which only Sluice's own client can join");
}

absl::StatusOr<LoDTensor> GatherRows(const Variable& from, std::span<const int64_t> ids,
                                     const MemoryBudget& budget) {
  const auto* tensor = std::get_if<LoDTensor>(&from);
  if (tensor == nullptr || tensor->dims().empty()) {
    return FailedPrecondition("only a dense tensor has rows to look up");
  }
  const int64_t height = tensor->dims()[0];
  const int64_t width = RowWidth(tensor->dims());
  const size_t row_bytes = width * SizeOf(tensor->dtype());
  ASSIGN_OR_RETURN(Buffer memory, budget.Allocate(ids.size() * row_bytes));
  ASSIGN_OR_RETURN(LoDTensor rows,
                   LoDTensor::Wrap(tensor->dtype(), {static_cast<int64_t>(ids.size()), width},
                                   std::move(memory)));
  std::byte* next = rows.buffer().data();
  for (const int64_t id : ids) {
    if (id < 0 || id >= height) return OutOfRange("row ", id, " is outside height ", height);
    next = std::copy_n(tensor->buffer().data() + id * row_bytes, row_bytes, next);
  }
  return rows;
}

}  // namespace

absl::StatusOr<Reply> EngineAdapter::Ask(v1::Request request, std::vector<NamedVariable> values,
                                         int rank) {
  auto promise = std::make_shared<std::promise<Reply>>();
  std::future<Reply> future = promise->get_future();
  engine_.Handle({.rank = rank, .blocking = true}, std::move(request), std::move(values),
                 [promise](Reply reply) { promise->set_value(std::move(reply)); });
  Reply reply = future.get();
  RETURN_IF_ERROR(reply.status);
  return reply;
}

absl::StatusOr<v1::Placement> EngineAdapter::Locate(const std::string& name) {
  ASSIGN_OR_RETURN(const Reply reply, Ask(GetRequest(name, true)));
  return reply.response.placements(0);
}

void EngineAdapter::Await(const std::string& name, Deadline deadline, StatusCallback done) {
  v1::Request request = GetRequest(name, true);
  request.mutable_get()->set_min_version(1);
  SetTimeout(request, Until(deadline));
  engine_.Handle({}, std::move(request), {}, StatusOnly(std::move(done)));
}

absl::StatusOr<std::vector<std::string>> EngineAdapter::List(const std::string& scope,
                                                             bool only_trainable) {
  v1::Request request;
  request.mutable_list()->set_scope(scope);
  ASSIGN_OR_RETURN(const Reply reply, Ask(std::move(request)));
  std::vector<std::string> names;
  for (const v1::Placement& placement : reply.response.placements()) {
    if (placement.trainable() || !only_trainable) names.push_back(placement.shape().name());
  }
  return names;
}

absl::StatusOr<std::string> EngineAdapter::OnlyTable() {
  ASSIGN_OR_RETURN(std::vector<std::string> names, Parameters());
  std::erase_if(names, [&](const std::string& name) {
    return !Locate(name).value_or(v1::Placement()).table();
  });
  if (names.size() == 1) return names[0];
  return FailedPrecondition("the request has no table_name, and this server holds ", names.size(),
                            " tables");
}

absl::Status EngineAdapter::Put(const std::string& name, Variable value) {
  const absl::StatusOr<v1::Placement> old = Locate(name);
  if (old.ok() && old->upload() != 0 && old->shape().name() == name) return NotWhole(*old);
  v1::Request request;
  request.mutable_put();
  return Ask(std::move(request), {{name, std::move(value)}}).status();
}

absl::StatusOr<Variable> EngineAdapter::Get(const std::string& name) {
  ASSIGN_OR_RETURN(Reply reply, Ask(GetRequest(name, false)));
  if (reply.values.empty()) return NotWhole(reply.response.placements(0));
  return std::move(reply.values[0].value);
}

absl::StatusOr<Variable> EngineAdapter::GetLocal(const std::string& name) {
  ASSIGN_OR_RETURN(const v1::Placement placement, Locate(name));
  if (!placement.table()) return Get(name);
  v1::Request request;
  request.mutable_fetch()->add_parts()->set_name(placement.shape().name());
  ASSIGN_OR_RETURN(Reply reply, Ask(std::move(request)));
  return std::move(reply.values[0].value);
}

absl::StatusOr<DenseSnapshot> EngineAdapter::Snapshot(const std::string& parameter) {
  ASSIGN_OR_RETURN(const ParameterPtr declared, engine_.FindParameter(parameter));
  if (!declared->whole()) return NotWhole(declared->Locate());
  return declared->dense()->Snapshot();
}

absl::StatusOr<LoDTensor> EngineAdapter::Lookup(const std::string& name, const LoDTensor& ids,
                                                bool training) {
  ASSIGN_OR_RETURN(const v1::Placement placement, Locate(name));
  const Dims row_dims(placement.shape().dims().begin(), placement.shape().dims().end());
  const absl::StatusOr<uint64_t> bytes =
      ByteSize(static_cast<DType>(placement.shape().dtype()), {ids.numel(), RowWidth(row_dims)});
  if (!bytes.ok() || *bytes >= INT32_MAX) {
    return ResourceExhausted(ids.numel(), " rows of ", Quote(name),
                             " do not fit in a message of 2 GiB; ask for fewer at a time");
  }
  if (!placement.trainable()) {
    ASSIGN_OR_RETURN(const Variable stored, Get(name));
    absl::StatusOr<LoDTensor> rows = GatherRows(stored, ids.span<int64_t>(), engine_.budget());
    if (!rows.ok()) return Annotate(rows.status(), "look up ", Quote(name));
    return rows;
  }
  v1::Request request;
  request.mutable_train()->set_read_only(!training);
  ASSIGN_OR_RETURN(Reply reply, Ask(std::move(request), {{placement.shape().name(), ids}}));
  return std::get<LoDTensor>(std::move(reply.values[0].value));
}

void EngineAdapter::Push(int rank, std::vector<NamedVariable> gradients, bool end_step,
                         StatusCallback done) {
  v1::Request request;
  request.mutable_train()->set_gradients(gradients.size());
  request.mutable_train()->set_end_step(end_step);
  request.mutable_train()->set_samples(1);
  SetTimeout(request, options().step_timeout);
  engine_.Handle({.rank = rank}, std::move(request), std::move(gradients),
                 StatusOnly(std::move(done)));
}

absl::Status EngineAdapter::SetLearningRate(const std::string& name, double lr) {
  v1::Request request;
  request.mutable_set_learning_rate()->add_names(name);
  request.mutable_set_learning_rate()->set_lr(lr);
  return Ask(std::move(request)).status();
}

absl::Status EngineAdapter::Finish(int rank) {
  v1::Request request;
  request.mutable_finish();
  return Ask(std::move(request), {}, rank).status();
}

}  // namespace sluice::fluid
