#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/tensor.h"

// Writes a safetensors file whose tensors need not be in memory.
namespace sluice {

// Takes the next bytes of a tensor, in pieces of any size, and keeps no reference to them.
using ByteSink = std::function<absl::Status(std::span<const std::byte>)>;

// A tensor whose elements are produced when its turn in the file comes.
struct StreamedTensor {
  // Requires host memory. The tensor's LoD is left out.
  static StreamedTensor Of(std::string name, const LoDTensor& tensor);

  std::string name;
  DType dtype = DType::kFloat32;
  Dims dims;
  // Passes all the elements to the sink, in row-major order.
  std::function<absl::Status(const ByteSink&)> produce;
};

// Writes the bytes that WriteTensorFile would, from first to last, so `path` may be a pipe. A file
// is replaced whole or not at all.
absl::Status WriteSafetensors(const std::string& path, const std::vector<StreamedTensor>& tensors);

}  // namespace sluice
