#include "client/training/read_plan.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// Has `fill` write a result in host memory, which is then copied if the result is on a GPU.
absl::Status FillOnHost(const LoDTensor& result, absl::FunctionRef<void(const Buffer&)> fill) {
  const Buffer& memory = result.buffer();
  if (!memory.place().is_cuda()) {
    fill(memory);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Buffer staged, Buffer::Allocate(memory.size(), Place::Pinned()));
  fill(staged);
  return CopySettledBytes(memory, staged);
}

// The memory that the servers' answers fill: the result itself, if they need no work.
absl::StatusOr<LoDTensor> MemoryToReceive(const internal::ClientState& client,
                                          const LoDTensor& result, const Dims& dims,
                                          bool in_order) {
  const DType wire = client.options.wire_dtype;
  return in_order && wire == DType::kFloat32 ? result : LoDTensor::Allocate(wire, dims);
}

// Rows that come in the wire's dtype, and in the order of the result unless there are positions.
class RowsPlan : public ReadPlan {
 public:
  RowsPlan(std::string parameter, std::string output, LoDTensor result, LoDTensor received,
           RoutedIds routed)
      : ReadPlan(std::move(parameter), std::move(output), std::move(result)),
        received_(std::move(received)),
        routed_(std::move(routed)) {}

  uint64_t work() const override { return is_direct() ? 0 : result().buffer().size(); }

  absl::Status Deliver(Answers, ThreadPool* pool) override {
    if (is_direct()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const LoDTensor rows, ConvertFloats(received_, DType::kFloat32));
    if (routed_.positions.empty()) return CopySettledBytes(result().buffer(), rows.buffer());
    return FillOnHost(result(),
                      [&](const Buffer& to) { ExpandRows(rows, routed_.positions, to, pool); });
  }

 protected:
  const LoDTensor& received() const { return received_; }
  const RoutedIds& routed() const { return routed_; }

 private:
  bool is_direct() const { return received_.buffer().data() == result().buffer().data(); }

  const LoDTensor received_;
  const RoutedIds routed_;
};

class PullPlan final : public RowsPlan {
 public:
  PullPlan(const std::string& name, LoDTensor result, LoDTensor received, std::vector<int> servers)
      : RowsPlan(name, name, std::move(result), std::move(received), {}),
        servers_(std::move(servers)) {}

  std::vector<Question> Questions() const override {
    std::vector<Question> questions(servers_.size());
    for (int64_t part = 0; part < std::ssize(servers_); ++part) {
      questions[part].server = servers_[part];
      questions[part].slots.emplace_back(
          PartOfTensor(received(), std::ssize(servers_), part).buffer());
    }
    return questions;
  }

 private:
  // Of each part.
  const std::vector<int> servers_;
};

class LookupPlan final : public RowsPlan {
 public:
  using RowsPlan::RowsPlan;

  std::vector<Question> Questions() const override {
    std::vector<Question> questions;
    for (int server = 0; server + 1 < std::ssize(routed().starts); ++server) {
      if (routed().starts[server] == routed().starts[server + 1]) continue;
      Question& question = questions.emplace_back(Question{server});
      question.values.push_back(ShareOf(server, routed().ids));
      question.slots.emplace_back(ShareOf(server, received()).buffer());
    }
    return questions;
  }

 private:
  // `rows` has one for each routed id.
  LoDTensor ShareOf(int server, const LoDTensor& rows) const {
    return SliceRows(rows, routed().starts[server], routed().starts[server + 1]);
  }
};

class PooledLookupPlan final : public ReadPlan {
 public:
  PooledLookupPlan(const RowLookup& lookup, LoDTensor result, std::vector<Question> questions,
                   std::vector<LoDTensor> sums)
      : ReadPlan(lookup.table, lookup.output, std::move(result)),
        questions_(std::move(questions)),
        sums_(std::move(sums)) {}

  std::vector<Question> Questions() const override { return questions_; }
  uint64_t work() const override {
    return is_direct() ? 0 : sums_.size() * result().buffer().size();
  }

  absl::Status Deliver(Answers, ThreadPool*) override {
    if (is_direct()) return absl::OkStatus();
    return FillOnHost(result(), [&](const Buffer& to) {
      auto* total = reinterpret_cast<float*>(to.data());
      std::fill_n(total, result().numel(), 0.0f);
      for (const LoDTensor& sum : sums_)
        params::AddElements(params::TermOf({sum}), 0, sum.numel(), total);
    });
  }

 private:
  bool is_direct() const {
    return sums_.size() == 1 && sums_[0].buffer().data() == result().buffer().data();
  }

  const std::vector<Question> questions_;
  // One for each question.
  const std::vector<LoDTensor> sums_;
};

absl::Status CheckLookup(const RowLookup& lookup) {
  if (lookup.ids.dtype() != DType::kInt64) {
    return InvalidArgument("the ids must be int64, not ", NameOf(lookup.ids.dtype()));
  }
  return lookup.output.empty() ? InvalidArgument("the output needs a name") : absl::OkStatus();
}

absl::StatusOr<LoDTensor> ResultOfRows(const Destination& destination, const std::string& name,
                                       const Dims& dims) {
  ASSIGN_OR_RETURN(Buffer memory, destination.ForRows(name, dims));
  return LoDTensor::Wrap(DType::kFloat32, dims, std::move(memory));
}

}  // namespace

absl::StatusOr<ReadPlanPtr> PlanPull(internal::ClientState& client, const std::string& name,
                                     const Destination& destination) {
  const auto layout = client.FindLayout(name);
  if (layout->table()) return InvalidArgument("it is a table; look up its rows by id");
  const Dims dims = DimsOf(layout->shape());
  ASSIGN_OR_RETURN(Buffer memory, destination.ForDense(name, DType::kFloat32, dims));
  ASSIGN_OR_RETURN(LoDTensor result, LoDTensor::Wrap(DType::kFloat32, dims, std::move(memory)));
  ASSIGN_OR_RETURN(LoDTensor received, MemoryToReceive(client, result, dims, /*in_order=*/true));
  std::vector<int> servers(layout->parts());
  for (uint32_t part = 0; part < servers.size(); ++part)
    servers[part] = client.map.ServerOfPart(name, part);
  return std::make_shared<PullPlan>(name, std::move(result), std::move(received),
                                    std::move(servers));
}

absl::StatusOr<ReadPlanPtr> PlanLookup(internal::ClientState& client, const RowLookup& lookup,
                                       const Destination& destination) {
  RETURN_IF_ERROR(CheckLookup(lookup));
  const auto layout = client.FindLayout(lookup.table);
  ASSIGN_OR_RETURN(const LoDTensor ids, ToHost(lookup.ids, HostCopy::kStaged));
  ASSIGN_OR_RETURN(RoutedIds routed, RouteIds(client, *layout, ids.buffer()));
  const int64_t width = RowWidth(DimsOf(layout->shape()));
  const int64_t distinct = routed.ids.numel();
  ASSIGN_OR_RETURN(LoDTensor result,
                   ResultOfRows(destination, lookup.output, {ids.numel(), width}));
  if (RowCount(ids.dims()) == ids.numel()) RETURN_IF_ERROR(result.SetLoD(ids.lod()));
  ASSIGN_OR_RETURN(LoDTensor received,
                   MemoryToReceive(client, result, {distinct, width}, routed.positions.empty()));
  return std::make_shared<LookupPlan>(lookup.table, lookup.output, std::move(result),
                                      std::move(received), std::move(routed));
}

absl::StatusOr<ReadPlanPtr> PlanPooledLookup(internal::ClientState& client, const RowLookup& lookup,
                                             const Bags& bags, const Destination& destination) {
  RETURN_IF_ERROR(CheckLookup(lookup));
  const auto layout = client.FindLayout(lookup.table);
  ASSIGN_OR_RETURN(const std::vector<RoutedBags> routed,
                   RouteBags(client, *layout, lookup.ids, bags));
  const Dims dims = {bags.count(), RowWidth(DimsOf(layout->shape()))};
  ASSIGN_OR_RETURN(LoDTensor result, ResultOfRows(destination, lookup.output, dims));
  std::vector<ReadPlan::Question> questions;
  std::vector<LoDTensor> sums;
  for (int server = 0; server < client.servers(); ++server) {
    const auto& [ids, share] = routed[server];
    if (ids.numel() == 0) continue;
    ASSIGN_OR_RETURN(sums.emplace_back(),
                     MemoryToReceive(client, result, dims, client.servers() == 1));
    questions.push_back(
        {server, v1::Train::BAGS, {ids, share.offsets, share.weights}, {sums.back().buffer()}});
  }
  return std::make_shared<PooledLookupPlan>(lookup, std::move(result), std::move(questions),
                                            std::move(sums));
}

}  // namespace sluice
