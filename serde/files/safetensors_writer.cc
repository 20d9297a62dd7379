#include "serde/files/safetensors_writer.h"

#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"

namespace sluice {
namespace {

absl::Status AppendElements(const StreamedTensor& tensor, BufferedWriter& writer) {
  ASSIGN_OR_RETURN(const uint64_t expected, ByteSize(tensor.dtype, tensor.dims));
  uint64_t produced = 0;
  RETURN_IF_ERROR(tensor.produce([&](files::Bytes bytes) {
    produced += bytes.size();
    return writer.Append(bytes);
  }));
  if (produced == expected) return absl::OkStatus();
  return Internal(Quote(tensor.name), " gave ", produced, " bytes, but ",
                  FormatShape(tensor.dtype, tensor.dims), " needs ", expected);
}

absl::Status StreamToFile(const std::string& path, const std::vector<StreamedTensor>& tensors) {
  ASSIGN_OR_RETURN(const files::SafetensorsLayout layout, files::LayOutSafetensors(tensors));
  return files::ReplaceFileWith(path, [&](const File& file) {
    BufferedWriter writer(file);
    RETURN_IF_ERROR(writer.Append(std::as_bytes(std::span(layout.header))));
    for (const size_t index : layout.order) RETURN_IF_ERROR(AppendElements(tensors[index], writer));
    return writer.Flush();
  });
}

}  // namespace

StreamedTensor StreamedTensor::Of(std::string name, const LoDTensor& tensor) {
  return {std::move(name), tensor.dtype(), tensor.dims(),
          [elements = tensor.buffer()](const ByteSink& sink) {
            return sink({elements.data(), elements.size()});
          }};
}

absl::Status WriteSafetensors(const std::string& path, const std::vector<StreamedTensor>& tensors) {
  return Annotate(StreamToFile(path, tensors), path);
}

}  // namespace sluice
