#include "server/fluid/gradients.h"

#include <charconv>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/gradient.h"
#include "transport/messages/values.h"

namespace sluice::fluid {
namespace {

// If `name` ends in `label` and a number, removes both and returns the number.
std::optional<int64_t> TakeNumberedSuffix(std::string_view& name, std::string_view label) {
  const size_t at = name.rfind(label);
  if (at == std::string_view::npos) return std::nullopt;
  int64_t number = 0;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + at + label.size(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  name = name.substr(0, at);
  return number;
}

absl::Status CheckSparseShape(const v1::Value& shape, const SelectedRows& gradient) {
  const Dims dims = DimsOf(shape);
  if (RowWidth(gradient.value().dims()) != RowWidth(dims)) {
    return InvalidArgument("its rows have ", RowWidth(gradient.value().dims()),
                           " elements but the parameter's have ", RowWidth(dims));
  }
  const bool table = shape.kind() == v1::Value::SELECTED_ROWS;
  const int64_t height = table ? shape.height() : RowCount(dims);
  if (table && height == 0) return absl::OkStatus();
  for (const int64_t row : gradient.rows()) {
    if (row < 0 || row >= height) return OutOfRange("row ", row, " is outside height ", height);
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<GradientName> ParseGradientName(std::string_view name, bool geo) {
  constexpr std::string_view kDelta = ".delta";
  constexpr std::string_view kGrad = "@GRAD";
  GradientName parsed;
  if (geo && name.ends_with(kDelta)) {
    parsed.parameter = name.substr(0, name.size() - kDelta.size());
    return parsed;
  }
  parsed.summed = TakeNumberedSuffix(name, ".pserver_").has_value();
  parsed.trainer = TakeNumberedSuffix(name, ".trainer_");
  const std::optional<int64_t> block = TakeNumberedSuffix(name, ".block");
  if (!name.ends_with(kGrad)) return std::nullopt;
  parsed.parameter = name.substr(0, name.size() - kGrad.size());
  if (block.has_value()) parsed.parameter += ".block" + std::to_string(*block);
  return parsed;
}

absl::Status CheckGradient(const v1::Placement& parameter, const Variable& gradient) {
  if (std::holds_alternative<NcclId>(gradient)) return InvalidArgument("it is an NCCL id");
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  const LoDTensor& values = sparse != nullptr ? sparse->value() : std::get<LoDTensor>(gradient);
  if (values.dtype() != DType::kFloat32 && values.dtype() != DType::kFloat16) {
    return InvalidArgument("it is ", NameOf(values.dtype()), ", not float32 or float16");
  }
  if (sparse != nullptr) {
    RETURN_IF_ERROR(CheckSparseShape(parameter.shape(), *sparse));
  } else if (parameter.table()) {
    return InvalidArgument("a table takes only SelectedRows");
  } else if (values.dims() != DimsOf(parameter.shape())) {
    return InvalidArgument("it has dims ", FormatDims(values.dims()), " but the parameter has ",
                           FormatDims(DimsOf(parameter.shape())));
  }
  return AllFinite(values) ? absl::OkStatus() : InvalidArgument("it holds NaN or infinity");
}

}  // namespace sluice::fluid
