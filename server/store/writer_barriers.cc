#include "server/store/writer_barriers.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

std::vector<CallPtr> WriterBarriers::Arrive(const std::string& key, const v1::Writer& writer,
                                            const CallPtr& call, const std::string& deed) {
  std::shared_ptr<Barrier> barrier;
  CallPtr twin;
  absl::Status refusal;
  bool last = false;
  {
    MutexLock lock(mutex_);
    barrier = Open(key, writer.count());
    if (auto node = barrier->parked.extract(writer.index())) twin = node.mapped().lock();
    last = barrier->writers != writer.count() || barrier->parked.size() + 1 == writer.count();
    if (last) {
      barriers_.erase(key);
    } else {
      refusal = Park(barrier, writer.index(), call, deed);
    }
  }
  if (twin != nullptr) {
    waiting_.Fail([&](const Call& parked) { return &parked == twin.get(); },
                  Aborted("another call has taken the place of writer ", writer.index(),
                          "; give each writer a number of its own"));
  }
  if (barrier->writers != writer.count()) {
    refusal = InvalidArgument("writer ", writer.index(), " counts ", writer.count(),
                              " writers, but another counts ", barrier->writers);
    waiting_.Fail(barrier->topic, refusal);
  }
  if (!refusal.ok()) call->Finish(refusal);
  return last && refusal.ok() ? Release(*barrier, writer.index(), call) : std::vector<CallPtr>();
}

std::shared_ptr<WriterBarriers::Barrier> WriterBarriers::Open(const std::string& key,
                                                              uint32_t writers) {
  for (auto next = barriers_.begin(); next != barriers_.end();) {
    auto& parked = next->second->parked;
    std::erase_if(parked, [](const auto& one) { return one.second.expired(); });
    next = parked.empty() ? barriers_.erase(next) : std::next(next);
  }
  std::shared_ptr<Barrier>& barrier = barriers_[key];
  if (barrier == nullptr)
    barrier = std::make_shared<Barrier>(Barrier{Cat("\nwriters ", ++opened_), writers});
  return barrier;
}

absl::Status WriterBarriers::Park(const std::shared_ptr<Barrier>& barrier, uint32_t index,
                                  const CallPtr& call, const std::string& deed) {
  auto explain = [this, barrier, deed](const Call& late) {
    MutexLock lock(mutex_);
    uint32_t missing = 0;
    while (barrier->parked.contains(missing)) ++missing;
    const size_t others = barrier->writers - barrier->parked.size() - 1;
    return DeadlineExceeded("writer ", missing, " of ", barrier->writers,
                            others > 0 ? Cat(", and ", others, " more,") : "", " did not ", deed,
                            " in ", FormatSeconds(late.timeout));
  };
  auto resume = [barrier, index](const CallPtr& woken) { barrier->woken[index] = woken; };
  RETURN_IF_ERROR(waiting_.Park(barrier->topic, {call, std::move(resume), std::move(explain)}));
  barrier->parked[index] = call;
  return absl::OkStatus();
}

std::vector<CallPtr> WriterBarriers::Release(Barrier& barrier, uint32_t index,
                                             const CallPtr& call) {
  waiting_.Wake(barrier.topic);
  barrier.woken[index] = call;
  std::vector<CallPtr> calls;
  for (auto& [writer, woken] : std::exchange(barrier.woken, {})) calls.push_back(std::move(woken));
  if (calls.size() == barrier.writers) return calls;
  for (const CallPtr& one : calls)
    one->Finish(Aborted("a writer gave up just as the last one came; nothing has changed"));
  return {};
}

void WriterBarriers::ClientLost(uint64_t client) {
  std::vector<CallPtr> lost;
  {
    MutexLock lock(mutex_);
    for (const auto& [key, barrier] : barriers_) {
      for (const auto& [writer, weak] : barrier->parked) {
        const CallPtr call = weak.lock();
        if (call != nullptr && call->caller.client == client) lost.push_back(call);
      }
    }
  }
  if (lost.empty()) return;
  waiting_.Fail(
      [&](const Call& parked) {
        return std::ranges::any_of(lost,
                                   [&](const CallPtr& call) { return call.get() == &parked; });
      },
      Aborted("the server lost touch with this writer while it waited for the others"));
}

bool WriterBarriers::empty() const {
  MutexLock lock(mutex_);
  return barriers_.empty();
}

}  // namespace sluice
