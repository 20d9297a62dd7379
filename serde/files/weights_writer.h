#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "serde/files/row_sorter.h"
#include "sluice/variable.h"

// Writes a job's weights as safetensors. That format holds only plain tensors, so row ids and
// sequence offsets become tensors of their own.
namespace sluice {

inline std::string NameOfIds(const std::string& name) { return name + ".ids"; }
inline std::string NameOfOffsets(const std::string& name, size_t level) {
  return name + ".lod" + std::to_string(level);
}

// By name, and in host memory.
using Weights = std::map<std::string, std::variant<Variable, SortedRows>>;

// Appends NAME and NAME.ids.
void AppendSortedTable(const std::string& name, const SortedRows& table,
                       std::vector<StreamedTensor>& tensors);

// Returns the file's tensors.
absl::StatusOr<std::vector<StreamedTensor>> WriteWeights(const std::string& path,
                                                         const Weights& weights);

// Refuses a name that promises another format.
absl::Status CheckWeightsPath(const std::string& path);

}  // namespace sluice
