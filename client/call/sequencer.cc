#include "client/call/sequencer.h"

#include <algorithm>
#include <optional>

#include "core/status.h"
#include "core/thread/poll.h"

namespace sluice {

void Fence::Cover(Place place) {
  if (!place.is_cuda() || std::count(devices_.begin(), devices_.end(), place.device) > 0) return;
  devices_.push_back(place.device);
  absl::StatusOr<gpu::Event>& event = events_.emplace_back(gpu::Event::Create(place.device));
  if (!event.ok()) return;
  if (absl::Status recorded = event->Record(stream_); !recorded.ok()) event = recorded;
}

void Fence::Cover(const std::vector<NamedVariable>& variables) {
  for (const NamedVariable& variable : variables) {
    if (const auto* tensor = std::get_if<LoDTensor>(&variable.value)) Cover(tensor->place());
    if (const auto* rows = std::get_if<SelectedRows>(&variable.value)) Cover(rows->value().place());
  }
}

void Fence::DropIfPassed() {
  if (empty()) return;
  // Even an idle stream takes a few microseconds to reach an event.
  const auto reached = [](const auto& event) {
    return event.ok() && event->Reached().value_or(false);
  };
  if (!Spin(std::chrono::microseconds(30), [&] { return std::ranges::all_of(events_, reached); }))
    return;
  devices_.clear();
  events_.clear();
}

absl::Status Fence::Wait(const Operation& operation) const {
  // CUDA's own wait cannot be interrupted. Most kernels end while this still spins.
  const Deadline spin_until = After(absl::Microseconds(500));
  for (const absl::StatusOr<gpu::Event>& event : events_) {
    RETURN_IF_ERROR(event.status());
    while (!operation.ended()) {
      ASSIGN_OR_RETURN(const bool reached, event->Reached());
      if (reached) break;
      if (Clock::now() > spin_until) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  return absl::OkStatus();
}

void Sequencer::Run(OperationPtr operation, Fence fence, bool defer, Task task) {
  Item item = {std::move(operation), std::move(fence), std::move(task)};
  {
    MutexLock lock(mutex_);
    if (stopped_) return;
    if (defer || !item.fence.empty() || busy_ || !items_.empty()) {
      items_.push_back(std::move(item));
      if (!thread_.joinable()) thread_ = std::thread([this] { Work(); });
      return changed_.NotifyOne();
    }
    busy_ = true;
  }
  Execute(item);
}

void Sequencer::Stop() {
  std::thread thread;
  {
    MutexLock lock(mutex_);
    stopped_ = true;
    thread.swap(thread_);
    changed_.NotifyOne();
  }
  if (thread.joinable()) thread.join();
}

void Sequencer::Execute(const Item& item) {
  absl::Status status = item.fence.Wait(*item.operation);
  if (status.ok() && !item.operation->ended()) status = item.task();
  if (!status.ok()) item.operation->Fail(status);
  MutexLock lock(mutex_);
  busy_ = false;
  if (!items_.empty()) changed_.NotifyOne();
}

void Sequencer::Work() {
  while (true) {
    std::optional<Item> item;
    {
      MutexLock lock(mutex_);
      while (!stopped_ && (busy_ || items_.empty())) changed_.Wait(mutex_);
      if (stopped_) return;
      item = std::move(items_.front());
      items_.pop_front();
      busy_ = true;
    }
    Execute(*item);
  }
}

}  // namespace sluice
