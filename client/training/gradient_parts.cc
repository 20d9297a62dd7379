#include "client/training/gradient_parts.h"

#include "client/training/push.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using GradientParts = std::vector<GradientPart>;

absl::Status CheckGradientType(DType dtype) {
  if (params::IsTrainingFloat(dtype)) return {};
  return InvalidArgument("a gradient must be float32, float16 or bfloat16, not ", NameOf(dtype));
}

// Returns `rows` with the parameter's dims after the first.
absl::StatusOr<LoDTensor> AsRowsOf(const v1::Placement& layout, const LoDTensor& rows,
                                   int64_t count) {
  RETURN_IF_ERROR(CheckGradientType(rows.dtype()));
  Dims dims = DimsOf(layout.shape());
  if (dims.empty()) return InvalidArgument("a scalar's gradient must be dense");
  dims[0] = count;
  if (count > 0 && RowWidth(rows.dims()) != RowWidth(dims)) {
    return InvalidArgument("the gradient's rows have width ", RowWidth(rows.dims()),
                           " but the parameter's have ", RowWidth(dims));
  }
  return rows.Reshape(std::move(dims));
}

bool IsConverted(const internal::ClientState& client, const LoDTensor& gradient) {
  const DType wire = client.options.wire_dtype;
  return wire != DType::kFloat32 && wire != gradient.dtype();
}

// A lone server refuses a whole push by itself. Several do so for a push that they hold, which
// costs a round trip. That is less than a pass here, before a large dense gradient can leave.
bool ServersCheck(const internal::ClientState& client, const LoDTensor& gradient, bool is_dense) {
  const bool is_worth_holding = is_dense && gradient.buffer().size() >= 8 * kMiB;
  return !IsConverted(client, gradient) &&
         (client.servers() == 1 || (is_worth_holding && CanHoldPushes(client)));
}

// Converts to the wire's dtype, and refuses what is not finite or marks `parts` as unchecked.
absl::StatusOr<LoDTensor> ForWire(internal::ClientState& client, LoDTensor gradient, bool is_dense,
                                  GradientParts& parts) {
  if (ServersCheck(client, gradient, is_dense)) {
    for (GradientPart& part : parts) part.unchecked = true;
    return gradient;
  }
  const DType wire = client.options.wire_dtype;
  const bool converts = IsConverted(client, gradient);
  ASSIGN_OR_RETURN(gradient, ToHost(gradient, HostCopy::kStaged));
  if (converts) {
    ASSIGN_OR_RETURN(gradient, ConvertFloats(gradient, wire));
  }
  if (params::CheckElements(gradient, {client.PoolFor(gradient.buffer().size())}).ok())
    return gradient;
  return InvalidArgument("the gradient holds NaN or infinity",
                         converts ? Cat(" as ", NameOf(wire)) : "");
}

// Each holds a part of the parameter. One that gets no rows still gets an empty gradient, so that
// its optimizer counts the step.
GradientParts EmptyParts(const internal::ClientState& client, const v1::Placement& layout) {
  GradientParts parts(layout.table() ? client.servers() : layout.parts());
  for (uint32_t i = 0; i < parts.size(); ++i)
    parts[i].server = client.map.ServerOfPart(layout.shape().name(), i);
  return parts;
}

absl::StatusOr<GradientParts> CutDense(internal::ClientState& client, const v1::Placement& layout,
                                       const LoDTensor& gradient) {
  if (layout.table()) return InvalidArgument("a table's gradient must be SelectedRows");
  RETURN_IF_ERROR(CheckGradientType(gradient.dtype()));
  if (const Dims dims = DimsOf(layout.shape()); gradient.dims() != dims) {
    return InvalidArgument("the gradient has dims ", FormatDims(gradient.dims()),
                           " but the parameter has ", FormatDims(dims));
  }
  GradientParts parts = EmptyParts(client, layout);
  ASSIGN_OR_RETURN(const LoDTensor sent, ForWire(client, gradient, /*is_dense=*/true, parts));
  for (uint32_t i = 0; i < parts.size(); ++i)
    parts[i].value = PartOfTensor(sent, layout.parts(), i);
  return parts;
}

absl::StatusOr<GradientParts> CutSparse(internal::ClientState& client, const v1::Placement& layout,
                                        const SelectedRows& gradient) {
  ASSIGN_OR_RETURN(LoDTensor rows, AsRowsOf(layout, gradient.value(), std::ssize(gradient.rows())));
  ASSIGN_OR_RETURN(const RoutedIds routed, RouteIds(client, layout, gradient.rows_buffer()));
  if (!routed.positions.empty()) {
    ASSIGN_OR_RETURN(rows, ToHost(rows, HostCopy::kStaged));
    ASSIGN_OR_RETURN(rows, SumRoutedRows(rows, routed, client.PoolFor(rows.buffer().size())));
  }
  GradientParts parts = EmptyParts(client, layout);
  ASSIGN_OR_RETURN(rows, ForWire(client, std::move(rows), /*is_dense=*/false, parts));
  for (GradientPart& part : parts) {
    const int64_t begin = routed.starts[part.server];
    const int64_t end = routed.starts[part.server + 1];
    ASSIGN_OR_RETURN(part.value, SelectedRows::Wrap(SliceRows(routed.ids, begin, end).buffer(), 0,
                                                    SliceRows(rows, begin, end)));
  }
  return parts;
}

}  // namespace

absl::StatusOr<GradientParts> CutGradient(internal::ClientState& client,
                                          const v1::Placement& layout, const Variable& gradient) {
  if (const auto* dense = std::get_if<LoDTensor>(&gradient))
    return CutDense(client, layout, *dense);
  if (const auto* sparse = std::get_if<SelectedRows>(&gradient))
    return CutSparse(client, layout, *sparse);
  return InvalidArgument("an NCCL id is not a gradient");
}

absl::StatusOr<GradientParts> CutGradient(internal::ClientState& client,
                                          const v1::Placement& layout,
                                          const BagGradient& gradient) {
  ASSIGN_OR_RETURN(std::vector<RoutedBags> routed,
                   RouteBags(client, layout, gradient.ids, gradient.bags));
  ASSIGN_OR_RETURN(LoDTensor rows, AsRowsOf(layout, gradient.rows, gradient.bags.count()));
  GradientParts parts = EmptyParts(client, layout);
  ASSIGN_OR_RETURN(rows, ForWire(client, std::move(rows), /*is_dense=*/false, parts));
  for (GradientPart& part : parts) {
    part.value = rows;
    part.bags = std::move(routed[part.server]);
  }
  return parts;
}

uint64_t WorkOfCutting(const internal::ClientState& client, const Variable& gradient) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  if (sparse != nullptr)
    return params::BytesOf(gradient) + sparse->rows().size() * kBytesPerRoutedId;
  const auto* dense = std::get_if<LoDTensor>(&gradient);
  return dense == nullptr || ServersCheck(client, *dense, /*is_dense=*/true)
             ? 0
             : params::BytesOf(gradient);
}

}  // namespace sluice
