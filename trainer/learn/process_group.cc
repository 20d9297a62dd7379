#include "trainer/learn/process_group.h"

#include <utility>

#include "core/status.h"

namespace sluice::trainer {

absl::Status ProcessGroup::Join(const Setup& setup) {
  places_ = setup.places;
  CommunicatorOptions options = CommunicatorOptions::For(setup.job, setup.places);
  options.timeout = setup.client.timeout;
  options.credentials = setup.client.credentials;
  options.listen = setup.listen;
  options.interface = setup.interface;
  options.insecure = setup.insecure;
  options.share_gpu = setup.share_gpu;
  ASSIGN_OR_RETURN(communicator_, Communicator::Create(std::move(options)));
  if (setup.strategy == Strategy::kHybrid) PollForFailure();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<LoDTensor>> ProcessGroup::OnEveryPlace(const LoDTensor& tensor) const {
  std::vector<LoDTensor> copies;
  for (const Place place : places_) {
    ASSIGN_OR_RETURN(copies.emplace_back(), tensor.CopyTo(place));
  }
  return copies;
}

absl::StatusOr<LoDTensor> ProcessGroup::Broadcast(const LoDTensor& tensor) {
  if (tensor.numel() == 0) return tensor;
  ASSIGN_OR_RETURN(const std::vector<LoDTensor> copies, OnEveryPlace(tensor));
  RETURN_IF_ERROR(communicator_->Broadcast(copies));
  RETURN_IF_ERROR(communicator_->Synchronize());
  return copies[0].place().is_cuda() ? copies[0].CopyTo(Place::Host()) : copies[0];
}

absl::StatusOr<LoDTensor> ProcessGroup::BroadcastFromRank0(const LoDTensor& tensor) {
  constexpr int64_t kMaxDims = 2;
  if (alone()) return tensor;
  const auto dims = static_cast<int64_t>(tensor.dims().size());
  if (dims > kMaxDims) return InvalidArgument("a tensor of ", dims, " dims is no trainer's");
  std::vector<int64_t> own = {static_cast<int64_t>(tensor.dtype()), dims, 0, 0};
  std::copy(tensor.dims().begin(), tensor.dims().end(), own.begin() + 2);
  ASSIGN_OR_RETURN(const LoDTensor header, Broadcast(LoDTensor::FromVector(std::move(own))));
  if (communicator_->rank() == 0) return Broadcast(tensor);
  const std::span<const int64_t> shape = header.span<int64_t>();
  ASSIGN_OR_RETURN(const LoDTensor room,
                   LoDTensor::Allocate(static_cast<DType>(shape[0]),
                                       Dims(shape.begin() + 2, shape.begin() + 2 + shape[1])));
  return Broadcast(room);
}

absl::StatusOr<std::vector<int64_t>> ProcessGroup::AllReduceMax(std::vector<int64_t> numbers) {
  if (alone()) return numbers;
  ASSIGN_OR_RETURN(const std::vector<LoDTensor> copies,
                   OnEveryPlace(LoDTensor::FromVector(std::move(numbers))));
  RETURN_IF_ERROR(communicator_->AllReduce(copies, ReduceOp::kMax));
  RETURN_IF_ERROR(communicator_->Synchronize());
  ASSIGN_OR_RETURN(const LoDTensor result, copies[0].CopyTo(Place::Host()));
  return std::vector<int64_t>(result.span<int64_t>().begin(), result.span<int64_t>().end());
}

absl::Status ProcessGroup::Barrier() {
  return alone() ? absl::OkStatus() : communicator_->Barrier({.timeout = absl::Hours(24)});
}

void ProcessGroup::CancelOnFailure(const Pending& call) {
  const MutexLock lock(mutex_);
  call_to_cancel_ = call;
}

void ProcessGroup::PollForFailure() {
  if (!status().ok()) {
    const MutexLock lock(mutex_);
    if (call_to_cancel_) std::exchange(call_to_cancel_, std::nullopt)->Cancel();
  }
  timer_.Schedule(After(absl::Milliseconds(50)), [this] { PollForFailure(); });
}

}  // namespace sluice::trainer
