#include "client/training/step_plan.h"

#include "client/training/row_routing.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

absl::Status CheckGradientType(DType dtype) {
  if (params::IsTrainingFloat(dtype)) return {};
  return InvalidArgument("a gradient must be float32, float16 or bfloat16, not ", NameOf(dtype));
}

}  // namespace

absl::Status StepPlan::AddGradients(const std::vector<NamedVariable>& gradients) {
  for (const NamedVariable& gradient : gradients) {
    const auto layout = client_.FindLayout(gradient.name);
    absl::Status status;
    if (const auto* dense = std::get_if<LoDTensor>(&gradient.value)) {
      status = AddDense(*layout, *dense);
    } else if (const auto* sparse = std::get_if<SelectedRows>(&gradient.value)) {
      status = AddSparse(*layout, *sparse);
    } else {
      status = InvalidArgument("an NCCL id is not a gradient");
    }
    if (!status.ok()) return Annotate(status, "push ", Quote(gradient.name));
  }
  return absl::OkStatus();
}

absl::Status StepPlan::AddDense(const v1::Placement& layout, const LoDTensor& gradient) {
  if (layout.table()) return InvalidArgument("a table's gradient must be SelectedRows");
  RETURN_IF_ERROR(CheckGradientType(gradient.dtype()));
  if (const Dims dims = DimsOf(layout.shape()); gradient.dims() != dims) {
    return InvalidArgument("the gradient has dims ", FormatDims(gradient.dims()),
                           " but the parameter has ", FormatDims(dims));
  }
  ASSIGN_OR_RETURN(const LoDTensor sent, ForWire(gradient));
  const std::string& name = layout.shape().name();
  for (uint32_t part = 0; part < layout.parts(); ++part) {
    AddGradientPart(client_.map.ServerOfPart(name, part), layout,
                    PartOfTensor(sent, layout.parts(), part));
  }
  return absl::OkStatus();
}

absl::Status StepPlan::AddSparse(const v1::Placement& layout, const SelectedRows& gradient) {
  RETURN_IF_ERROR(CheckGradientType(gradient.value().dtype()));
  Dims dims = DimsOf(layout.shape());
  if (dims.empty()) return InvalidArgument("a scalar's gradient must be dense");
  dims[0] = static_cast<int64_t>(gradient.rows().size());
  if (dims[0] > 0 && RowWidth(gradient.value().dims()) != RowWidth(dims)) {
    return InvalidArgument("the gradient's rows have width ", RowWidth(gradient.value().dims()),
                           " but the parameter's have ", RowWidth(dims));
  }
  ASSIGN_OR_RETURN(const RoutedIds routed, RouteIds(client_, layout, gradient.rows_buffer()));
  ASSIGN_OR_RETURN(LoDTensor rows, gradient.value().Reshape(dims));
  if (!routed.positions.empty()) {
    ASSIGN_OR_RETURN(rows, ToHost(rows, HostCopy::kStaged));
    ASSIGN_OR_RETURN(rows, ConvertFloats(rows, DType::kFloat32));
    ASSIGN_OR_RETURN(rows, SumRoutedRows(rows, routed));
  }
  ASSIGN_OR_RETURN(rows, ForWire(std::move(rows)));
  // A server with no rows still gets an empty gradient, so that its optimizer counts the step.
  const std::string& name = layout.shape().name();
  for (uint32_t part = 0; part < (layout.table() ? client_.servers() : layout.parts()); ++part) {
    const int server = client_.map.ServerOfPart(name, part);
    const int64_t begin = routed.starts[server];
    const int64_t end = routed.starts[server + 1];
    ASSIGN_OR_RETURN(SelectedRows share,
                     SelectedRows::Wrap(SliceRows(routed.ids, begin, end).buffer(), 0,
                                        SliceRows(rows, begin, end)));
    AddGradientPart(server, layout, std::move(share));
  }
  return absl::OkStatus();
}

absl::Status StepPlan::AddPull(const std::string& name) {
  const auto layout = client_.FindLayout(name);
  if (layout->table()) {
    return InvalidArgument("pull ", Quote(name), ": it is a table; look up its rows by id");
  }
  const Dims dims = DimsOf(layout->shape());
  absl::StatusOr<Buffer> memory = destination_.ForDense(name, DType::kFloat32, dims);
  if (!memory.ok()) return Annotate(memory.status(), "pull ", Quote(name));
  ASSIGN_OR_RETURN(LoDTensor result, LoDTensor::Wrap(DType::kFloat32, dims, *std::move(memory)));
  ASSIGN_OR_RETURN(const Output* output, AddOutput(name, std::move(result), dims, {}));
  for (uint32_t part = 0; part < layout->parts(); ++part) {
    const int server = client_.map.ServerOfPart(name, part);
    requests_[server].request.mutable_train()->add_pull(name);
    slots_[server].push_back(PartOfTensor(output->received, layout->parts(), part).buffer());
  }
  return absl::OkStatus();
}

absl::Status StepPlan::AddLookup(const RowLookup& lookup) {
  const absl::Status status = PlanLookup(lookup);
  return status.ok() ? status : Annotate(status, "look up ", Quote(lookup.table));
}

absl::Status StepPlan::PlanLookup(const RowLookup& lookup) {
  if (lookup.ids.dtype() != DType::kInt64) {
    return InvalidArgument("the ids must be int64, not ", NameOf(lookup.ids.dtype()));
  }
  if (lookup.output.empty()) return InvalidArgument("the output needs a name");
  const auto layout = client_.FindLayout(lookup.table);
  ASSIGN_OR_RETURN(const LoDTensor ids, ToHost(lookup.ids, HostCopy::kStaged));
  ASSIGN_OR_RETURN(RoutedIds routed, RouteIds(client_, *layout, ids.buffer()));
  const int64_t width = RowWidth(DimsOf(layout->shape()));
  const Dims dims = {ids.numel(), width};
  // The number of ids varies from batch to batch, so a tensor of another size is replaced.
  absl::StatusOr<Buffer> memory = destination_.ForDense(lookup.output, DType::kFloat32, dims);
  ASSIGN_OR_RETURN(LoDTensor result,
                   memory.ok() ? LoDTensor::Wrap(DType::kFloat32, dims, *std::move(memory))
                               : LoDTensor::Allocate(DType::kFloat32, dims, destination_.place));
  if (RowCount(ids.dims()) == ids.numel()) RETURN_IF_ERROR(result.SetLoD(ids.lod()));
  ASSIGN_OR_RETURN(const Output* output,
                   AddOutput(lookup.output, std::move(result), {routed.ids.numel(), width},
                             std::move(routed.positions)));
  for (int server = 0; server < client_.servers(); ++server) {
    const int64_t begin = routed.starts[server];
    const int64_t end = routed.starts[server + 1];
    if (begin == end) continue;
    requests_[server].values.push_back({lookup.table, SliceRows(routed.ids, begin, end)});
    slots_[server].push_back(SliceRows(output->received, begin, end).buffer());
  }
  return absl::OkStatus();
}

std::vector<Exchange> StepPlan::Requests(const v1::Train& settings) {
  for (int server = 0; server < client_.servers() && settings.end_step(); ++server) {
    requests_.IndexOf(server);
  }
  for (Exchange& exchange : requests_.exchanges()) {
    exchange.request.set_ordered(true);
    exchange.request.mutable_train()->MergeFrom(settings);
    expected_.push_back(slots_[exchange.server].size());
    exchange.memory_for = [slots = std::move(slots_[exchange.server])](
                              const v1::Value&, int index, size_t size) -> absl::StatusOr<Buffer> {
      if (index < slots.size() && slots[index].size() == size) return slots[index];
      return DataLoss(
          "the server's parameter has another shape than this client knew, so it was dropped and "
          "declared again; repeat the call");
    };
  }
  return std::move(requests_.exchanges());
}

absl::Status StepPlan::Deliver(const std::vector<Answer>& answers,
                               internal::Completion::Versions& versions) {
  for (size_t i = 0; i < answers.size(); ++i) {
    const Answer& answer = answers[i];
    if (answer.values.size() != expected_[i] || answer.response.versions_size() != expected_[i]) {
      return DataLoss("a server answered with ", answer.values.size(), " values, not ",
                      expected_[i]);
    }
    for (int k = 0; k < answer.values.size(); ++k) {
      versions.emplace_back(answer.values[k].name, answer.response.versions(k));
    }
  }
  for (const Output& output : outputs_) {
    if (output.direct) continue;
    ASSIGN_OR_RETURN(const LoDTensor rows, ConvertFloats(output.received, DType::kFloat32));
    const Buffer& result = output.result.buffer();
    Buffer ready = rows.buffer();
    if (!output.positions.empty()) {
      ready = result;
      if (result.place().is_cuda()) {
        ASSIGN_OR_RETURN(ready, Buffer::Allocate(result.size(), Place::Pinned()));
      }
      ExpandRows(rows.buffer(), output.positions, ready);
    }
    if (ready.data() != result.data()) RETURN_IF_ERROR(CopySettledBytes(result, ready));
  }
  for (Output& output : outputs_) destination_.scope.Set(output.name, std::move(output.result));
  outputs_.clear();
  return absl::OkStatus();
}

absl::StatusOr<LoDTensor> StepPlan::ForWire(LoDTensor gradient) const {
  const DType wire = client_.options.wire_dtype;
  const bool converts = wire != DType::kFloat32 && wire != gradient.dtype();
  // A lone server refuses the whole push by itself, which saves a pass over the gradient here.
  if (!converts && client_.servers() == 1) return gradient;
  ASSIGN_OR_RETURN(gradient, ToHost(gradient, HostCopy::kStaged));
  if (converts) {
    ASSIGN_OR_RETURN(gradient, ConvertFloats(gradient, wire));
  }
  if (AllFinite(gradient)) return gradient;
  return InvalidArgument("the gradient holds NaN or infinity",
                         converts ? Cat(" as ", NameOf(wire)) : "");
}

absl::StatusOr<StepPlan::Output*> StepPlan::AddOutput(const std::string& name, LoDTensor result,
                                                      Dims received_dims,
                                                      std::vector<uint32_t> positions) {
  const DType wire = client_.options.wire_dtype;
  const bool direct = wire == DType::kFloat32 && positions.empty();
  LoDTensor received = result;
  if (!direct) {
    ASSIGN_OR_RETURN(received, LoDTensor::Allocate(wire, std::move(received_dims)));
  }
  return &outputs_.emplace_back(
      Output{name, std::move(result), std::move(received), direct, std::move(positions)});
}

void StepPlan::AddGradientPart(int server, const v1::Placement& layout, Variable part) {
  if (client_.servers() > 1) costs_[server].Add(layout, part);
  Exchange& exchange = requests_[server];
  exchange.values.push_back({layout.shape().name(), std::move(part)});
  exchange.request.mutable_train()->set_gradients(exchange.values.size());
}

}  // namespace sluice
