#include "server/training/arriving_push.h"

#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {

std::shared_ptr<ArrivingPush> ArrivingPush::Of(const v1::Request& request,
                                               std::span<const Buffer> blobs) {
  const v1::Train& train = request.train();
  if (train.gradients() == 0 || train.gradients() > request.values_size()) return nullptr;
  auto push = std::make_shared<ArrivingPush>();
  uint64_t offset = 0;
  for (int i = 0; i < train.gradients(); ++i) {
    const v1::Value& value = request.values(i);
    const auto dtype = static_cast<DType>(value.dtype());
    if ((i < train.forms_size() && train.forms(i) != v1::Train::PLAIN) ||
        value.kind() == v1::Value::NCCL_ID || !params::IsTrainingFloat(dtype)) {
      return nullptr;
    }
    const absl::StatusOr<LoDTensor> elements = LoDTensor::Wrap(dtype, DimsOf(value), blobs[0]);
    if (!elements.ok()) return nullptr;
    const bool is_dense = value.kind() == v1::Value::LOD_TENSOR;
    push->parts_.push_back({value.name(), is_dense, *elements, offset});
    push->unchecked_bytes_ += blobs[0].size();
    offset += blobs[0].size() + (is_dense ? 0 : blobs[1].size());
    blobs = blobs.subspan(is_dense ? 1 : 2);
  }
  return push;
}

bool ArrivingPush::Check(uint64_t offset, uint64_t size) {
  bool finite = true;
  ForEachPartIn(parts_, offset, size, [&](size_t index, uint64_t begin, uint64_t end) {
    const LoDTensor& elements = parts_[index].elements;
    const size_t width = SizeOf(elements.dtype());
    // An element that two chunks share is left to the check of the whole.
    finite = finite && begin % width == 0 && end % width == 0 &&
             params::ElementsFinite(elements.buffer().data() + begin, elements.dtype(),
                                    (end - begin) / width);
    if (finite) unchecked_bytes_ -= end - begin;
  });
  return finite;
}

}  // namespace sluice
