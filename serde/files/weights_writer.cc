#include "serde/files/weights_writer.h"

#include <filesystem>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

using ExportedTensors = std::vector<StreamedTensor>;

absl::Status AppendPlainTensors(const std::string& name, const Variable& variable,
                                ExportedTensors& tensors) {
  if (const auto* id = std::get_if<NcclId>(&variable)) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(id->bytes.data());
    tensors.push_back(
        StreamedTensor::Of(name, LoDTensor::FromVector<uint8_t>({bytes, bytes + sizeof *id})));
    return absl::OkStatus();
  }
  const auto* rows = std::get_if<SelectedRows>(&variable);
  const LoDTensor& values = *ElementsOf(variable);
  tensors.push_back(StreamedTensor::Of(name, values));
  if (rows != nullptr) {
    ASSIGN_OR_RETURN(const LoDTensor ids, LoDTensor::Wrap(DType::kInt64, {RowCount(values.dims())},
                                                          rows->rows_buffer()));
    tensors.push_back(StreamedTensor::Of(NameOfIds(name), ids));
  }
  const LoD& lod = values.lod();
  for (size_t level = 0; level < lod.size(); ++level) {
    std::vector<int64_t> offsets(lod[level].begin(), lod[level].end());
    tensors.push_back(
        StreamedTensor::Of(NameOfOffsets(name, level), LoDTensor::FromVector(std::move(offsets))));
  }
  return absl::OkStatus();
}

}  // namespace

void AppendSortedTable(const std::string& name, const SortedRows& table, ExportedTensors& tensors) {
  tensors.push_back({name, DType::kFloat32, Dims{table.rows(), table.width()},
                     [table](const ByteSink& sink) { return table.ReadValues(sink); }});
  tensors.push_back({NameOfIds(name), DType::kInt64, Dims{table.rows()},
                     [table](const ByteSink& sink) { return table.ReadIds(sink); }});
}

absl::StatusOr<std::vector<StreamedTensor>> WriteWeights(const std::string& path,
                                                         const Weights& weights) {
  if (weights.empty()) return NotFound("there are no variables to export");
  ExportedTensors tensors;
  // A file has one header, so it keeps the root's metadata, or else that of the only scope with
  // any.
  const auto with_metadata =
      std::ranges::count_if(weights, IsMetadataName, &Weights::value_type::first);
  for (const auto& [name, value] : weights) {
    if (IsMetadataName(name)) {
      if (const auto* text = std::get_if<Variable>(&value);
          text != nullptr && (name == kMetadataVariable || with_metadata == 1))
        RETURN_IF_ERROR(AppendPlainTensors(kMetadataVariable, *text, tensors));
    } else if (const auto* table = std::get_if<SortedRows>(&value)) {
      AppendSortedTable(name, *table, tensors);
    } else {
      RETURN_IF_ERROR(AppendPlainTensors(name, std::get<Variable>(value), tensors));
    }
  }
  RETURN_IF_ERROR(WriteSafetensors(path, tensors));
  std::erase_if(tensors, [](const StreamedTensor& one) { return one.name == kMetadataVariable; });
  return tensors;
}

absl::Status CheckWeightsPath(const std::string& path) {
  if (std::filesystem::path(path).has_extension() &&
      FormatOfPath(path).value_or(FileFormat::kPaddle) != FileFormat::kSafetensors) {
    return InvalidArgument(path, ": export writes safetensors; end the name in .safetensors");
  }
  return absl::OkStatus();
}

}  // namespace sluice
