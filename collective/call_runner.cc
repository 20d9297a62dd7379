#include "collective/call_runner.h"

#include <utility>

#include "core/hash.h"
#include "core/status.h"

namespace sluice::collective {

absl::StatusOr<std::unique_ptr<CallRunner>> CallRunner::Create(CommunicatorOptions options) {
  ASSIGN_OR_RETURN(Ring ring, FormRing(options));
  std::vector<OwnStream> own(options.places.size());
  for (size_t i = 0; i < own.size(); ++i) {
    if (!options.places[i].is_cuda()) continue;
    ASSIGN_OR_RETURN(own[i].stream, gpu::NewStream(options.places[i].device));
    ASSIGN_OR_RETURN(own[i].event, gpu::Event::Create(options.places[i].device));
  }
  return std::unique_ptr<CallRunner>(
      new CallRunner(std::move(options), std::move(ring), std::move(own)));
}

CallRunner::~CallRunner() {
  Synchronize().IgnoreError();
  ring_.watchdog->Leave(After(options_.timeout));
}

absl::Status CallRunner::Call(const absl::StatusOr<Plan>& plan, const CollectiveOptions& options) {
  Watchdog& watchdog = *ring_.watchdog;
  absl::Status refusal = plan.ok() ? CheckStreams(options.streams) : plan.status();
  if (refusal.ok() && plan->run) refusal = CheckNotCaptured(options.streams);
  std::string description =
      refusal.ok() ? plan->description : Cat("a bad call (", refusal.message(), ")");
  const uint64_t hash = HashBytes(description);
  const bool announce = options_.world > 1 && ring_.kind != Communicator::Backend::kGloo;
  ASSIGN_OR_RETURN(
      const uint64_t call,
      watchdog.Begin(std::move(description), options.timeout.value_or(options_.timeout), announce));
  const bool moves_data = refusal.ok() && plan->run;
  if (options_.world > 1 && (!moves_data || IsFirst(hash))) {
    RETURN_IF_ERROR(watchdog.AwaitStarted(call));
  }
  if (moves_data) {
    const absl::Status status = Run(*plan, {call, hash ^ Mix(call)}, options);
    if (!status.ok()) return watchdog.Fail(call, status);
  }
  ring_.backend->EndCall(call, watchdog);
  return refusal;
}

absl::Status CallRunner::Run(const Plan& plan, Operation operation,
                             const CollectiveOptions& options) {
  operation.operands.resize(own_.size());
  for (size_t i = 0; i < own_.size(); ++i) {
    Stream& stream = operation.operands[i].stream;
    if (!options.streams.empty()) stream = options.streams[i];
    if (!options.own_stream || own_[i].stream == nullptr) continue;
    RETURN_IF_ERROR(own_[i].event.Record(stream));
    stream = own_[i].stream.get();
    RETURN_IF_ERROR(own_[i].event.Block(stream));
  }
  return plan.run(*ring_.backend, std::move(operation));
}

absl::Status CallRunner::Join(const std::vector<Stream>& streams) {
  RETURN_IF_ERROR(CheckStreams(streams));
  for (size_t i = 0; i < own_.size(); ++i) {
    if (own_[i].stream == nullptr) continue;
    RETURN_IF_ERROR(own_[i].event.Record(own_[i].stream.get()));
    RETURN_IF_ERROR(own_[i].event.Block(streams.empty() ? nullptr : streams[i]));
  }
  return ring_.watchdog->status();
}

absl::Status CallRunner::Synchronize() {
  RETURN_IF_ERROR(ring_.backend->Wait());
  return ring_.watchdog->status();
}

absl::Status CallRunner::CheckStreams(const std::vector<Stream>& streams) const {
  if (streams.empty() || streams.size() == own_.size()) return absl::OkStatus();
  return InvalidArgument(streams.size(), " streams were given for ", own_.size(), " places");
}

// A graph would replay the call with no deadline, and with no check that the ranks agree.
absl::Status CallRunner::CheckNotCaptured(const std::vector<Stream>& streams) const {
  for (size_t i = 0; i < options_.places.size(); ++i) {
    const Place place = options_.places[i];
    if (!place.is_cuda()) continue;
    ASSIGN_OR_RETURN(const bool capturing,
                     gpu::IsCapturing(place.device, streams.empty() ? nullptr : streams[i]));
    if (!capturing) continue;
    return FailedPrecondition("the stream of place ", i,
                              " is being captured, and a collective cannot be part of a CUDA "
                              "graph; make the call before or after the capture");
  }
  return absl::OkStatus();
}

bool CallRunner::IsFirst(uint64_t description_hash) {
  constexpr size_t kMaxRemembered = 1 << 14;
  if (agreed_.size() >= kMaxRemembered) agreed_.clear();
  return agreed_.insert(description_hash).second;
}

}  // namespace sluice::collective
