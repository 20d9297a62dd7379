#include "core/tensor/scatter_rows.h"

#include <algorithm>
#include <cstring>

#include "core/gpu/gpu.h"
#include "core/gpu/scatter_kernel.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<std::optional<Stream>> ScatterRows(const LoDTensor& rows, const LoDTensor& places,
                                                  const LoDTensor& into) {
  const int64_t width = RowWidth(into.dims());
  const auto list = places.span<const int64_t>();
  const auto is_outside = [height = RowCount(into.dims())](int64_t at) {
    return at < 0 || at >= height;
  };
  if (places.dtype() != DType::kInt64 || rows.dtype() != into.dtype() ||
      rows.dims() != Dims{places.numel(), width} || std::ranges::any_of(list, is_outside)) {
    return InvalidArgument(FormatShape(rows.dtype(), rows.dims()), " are not rows of ",
                           FormatShape(into.dtype(), into.dims()));
  }
  if (rows.numel() == 0) return std::nullopt;
#if SLUICE_WITH_CUDA
  if (into.place().is_cuda()) {
    const int device = into.place().device;
    ASSIGN_OR_RETURN(Stream stream, gpu::ThreadStream(device));
    const gpu::DeviceGuard guard(device);
    RETURN_IF_ERROR(guard.status());
    RETURN_IF_ERROR(
        gpu::Check(gpu::LaunchScatter(rows.span<float>().data(), list.data(), places.numel(), width,
                                      into.span<float>().data(), stream),
                   "copy rows to the GPU"));
    return stream;
  }
#endif
  const size_t bytes = width * SizeOf(into.dtype());
  for (size_t i = 0; i < list.size(); ++i) {
    std::memcpy(into.buffer().data() + list[i] * bytes, rows.buffer().data() + i * bytes, bytes);
  }
  return std::nullopt;
}

}  // namespace sluice
