#include "client/training/streaming.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "client/store/reads.h"
#include "core/tensor/shape.h"

namespace sluice {
namespace {

bool HasLargeDenseValue(const Exchange& exchange) {
  return std::ranges::any_of(exchange.values, [](const NamedVariable& variable) {
    const auto* dense = std::get_if<LoDTensor>(&variable.value);
    return dense != nullptr && dense->buffer().size() >= kLeastStreamedBytes;
  });
}

// A caller may pull into the very tensor that it pushes, which must then be read to its end first.
bool WritesToWhatItSends(std::vector<Buffer> destinations, const std::vector<Exchange>& exchanges) {
  const auto end_of = [](const Buffer& buffer) { return buffer.data() + buffer.size(); };
  std::ranges::sort(destinations, {}, &Buffer::data);
  // For each destination, the highest end of those up to it.
  std::vector<std::byte*> reach;
  reach.reserve(destinations.size());
  for (const Buffer& one : destinations)
    reach.push_back(std::max(end_of(one), reach.empty() ? nullptr : reach.back(), std::less()));
  const auto is_written = [&](const Buffer& sent) {
    const auto after = std::ranges::lower_bound(destinations, end_of(sent), {}, &Buffer::data);
    const auto count = after - destinations.begin();
    return count > 0 && std::less()(sent.data(), reach[count - 1]);
  };
  for (const Exchange& exchange : exchanges) {
    for (const NamedVariable& value : exchange.values) {
      const auto* sparse = std::get_if<SelectedRows>(&value.value);
      if (is_written(ElementsOf(value.value)->buffer()) ||
          (sparse != nullptr && is_written(sparse->rows_buffer())))
        return true;
    }
  }
  return false;
}

// The error of a step must not wait for a server that is gone.
void CancelOnceOutOfTouch(internal::ClientState& client, const Pending& call) {
  if (call.WaitFor(absl::ZeroDuration())) return;
  if (!std::ranges::all_of(client.sessions, &ClientSession::IsInTouch)) return call.Cancel();
  client.timer.Schedule(After(absl::Milliseconds(100)),
                        [&client, call] { CancelOnceOutOfTouch(client, call); });
}

}  // namespace

void AllowEarlyAnswers(Operation& operation, const Step& step, std::vector<Buffer> destinations,
                       std::vector<Exchange>& exchanges) {
  internal::ClientState& client = operation.client();
  if (!step.pushes || !step.options.end_step || step.reads.parameters.empty() ||
      client.mode() != Mode::kSync || client.options.wire_dtype != DType::kFloat32 ||
      std::ranges::none_of(exchanges, HasLargeDenseValue) ||
      WritesToWhatItSends(std::move(destinations), exchanges)) {
    return;
  }
  const auto written = std::make_shared<std::atomic<bool>>(false);
  for (Exchange& exchange : exchanges) {
    exchange.request.mutable_train()->set_streams(true);
    exchange.on_early = [written] { *written = true; };
  }
  if (!step.options.in_place) return;
  const GetOptions options = {
      .timeout = std::min(client.options.timeout, operation.remaining() + absl::Seconds(1)),
      .in_place = true,
      .stream = step.options.stream};
  auto repair = [&client, &operation, written, names = step.reads.parameters, into = step.into,
                 options](const absl::Status& why) mutable -> std::optional<Pending> {
    if (!*written) return std::nullopt;
    if (absl::IsCancelled(why) || operation.expired()) return internal::Finished(why);
    std::erase_if(names, [&](const std::string& name) { return !into.FindLocal(name).ok(); });
    const Pending get = StartGet(client, names, into, options);
    CancelOnceOutOfTouch(client, get);
    return get;
  };
  operation.OnFailure(
      std::move(repair),
      "; the tensors to fill may hold weights that never counted, so pull them again");
}

}  // namespace sluice
