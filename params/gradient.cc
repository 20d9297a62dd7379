#include "params/gradient.h"

#include "core/status.h"
#include "params/kernels.h"
#include "params/sum.h"

namespace sluice {

bool AllFinite(const LoDTensor& host_tensor) {
  return !params::IsTrainingFloat(host_tensor.dtype()) ||
         params::ElementsFinite(host_tensor.buffer().data(), host_tensor.dtype(),
                                host_tensor.numel());
}

absl::StatusOr<LoDTensor> ConvertFloats(const LoDTensor& host_tensor, DType to) {
  const DType from = host_tensor.dtype();
  if (from == to) return host_tensor;
  if (!params::IsTrainingFloat(from) || !params::IsTrainingFloat(to)) {
    return InvalidArgument("cannot convert ", NameOf(from), " to ", NameOf(to),
                           "; both must be float32, float16 or bfloat16");
  }
  if (host_tensor.place().is_cuda()) return InvalidArgument("cannot convert a tensor on a GPU");
  ASSIGN_OR_RETURN(LoDTensor result, LoDTensor::Allocate(to, host_tensor.dims()));
  params::ConvertElements(host_tensor.buffer().data(), from, host_tensor.numel(),
                          result.buffer().data(), to);
  RETURN_IF_ERROR(result.SetLoD(host_tensor.lod()));
  return result;
}

}  // namespace sluice
