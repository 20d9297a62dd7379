#include "server/training/step_stream.h"

#include <set>
#include <utility>

#include "server/server_options.h"
#include "transport/messages/operations.h"

namespace sluice {
namespace {

// Sums of that many weights fit 64 bits.
constexpr int64_t kMostStreamedSamples = int64_t{1} << 32;

// Its `gradients` are empty if it can have no part.
StreamedPush DescribePush(const v1::Train& train, const ArrivingPush& push) {
  StreamedPush streamed = {.samples = train.samples()};
  std::set<std::string_view> names;
  for (const ArrivingPush::Part& part : push.parts()) {
    if (!names.insert(part.name).second) return {};
    if (part.is_dense && part.elements.buffer().size() >= kLeastStreamedBytes)
      streamed.gradients.push_back(part);
  }
  if (!train.streams() || (train.has_dtype() && train.dtype() != static_cast<int>(DType::kFloat32)))
    return streamed;
  for (int i = 0; i < train.pull_size(); ++i) {
    if (names.contains(train.pull(i))) streamed.pulls[train.pull(i)] = i;
  }
  return streamed;
}

}  // namespace

std::shared_ptr<StepStream::Entry> StepStream::Join(const Caller& caller, const v1::Train& train,
                                                    const ArrivingPush& push,
                                                    EarlyAnswer::Begin begin_answer) {
  if (!TrainsSynchronously(job_.options) || caller.rank < 0 || !train.end_step() ||
      train.samples() <= 0 || train.samples() > kMostStreamedSamples) {
    return nullptr;
  }
  StreamedPush streamed = DescribePush(train, push);
  if (streamed.gradients.empty()) return nullptr;
  streamed.begin_answer = std::move(begin_answer);
  int trainers = 0;
  {
    MutexLock lock(job_.mutex);
    // A push that is sent ahead of its turn belongs to a later step.
    if (!job_.failure.ok() || !job_.Admit(caller).ok() || !job_.rule.IsAmongSlowest(caller.rank) ||
        job_.rule.applying()) {
      return nullptr;
    }
    trainers = job_.rule.active();
  }
  std::shared_ptr<Entry> entry;
  std::shared_ptr<StepFlow> started;
  {
    MutexLock lock(mutex_);
    if (flow_ != nullptr || members_.contains(caller.rank)) return nullptr;
    streamed.id = ++last_id_;
    entry = std::make_shared<Entry>(*this, caller.rank, streamed.id);
    members_[caller.rank] = std::move(streamed);
    if (std::ssize(members_) != trainers) return entry;
    started = flow_ = StepFlow::Start(members_, variables_, budget_);
  }
  if (started != nullptr) started->Flush();
  return entry;
}

void StepStream::OnArrived(int rank, uint64_t id, uint64_t offset, uint64_t size) {
  std::shared_ptr<StepFlow> flow;
  {
    MutexLock lock(mutex_);
    const auto member = members_.find(rank);
    if (member == members_.end() || member->second.id != id) return;
    member->second.arrived.emplace_back(offset, size);
    flow = flow_;
  }
  if (flow != nullptr) flow->OnArrived(rank, offset, size);
}

void StepStream::Leave(int rank, uint64_t id) {
  // These are freed after the lock.
  decltype(members_)::node_type left;
  std::shared_ptr<StepFlow> flow;
  MutexLock lock(mutex_);
  const auto member = members_.find(rank);
  if (member == members_.end() || member->second.id != id) return;
  left = members_.extract(member);
  flow.swap(flow_);
  if (flow != nullptr) flow->Abandon();
}

Applier::Shadows StepStream::TakeShadows() {
  std::map<int, StreamedPush> members;
  std::shared_ptr<StepFlow> flow;
  {
    MutexLock lock(mutex_);
    members.swap(members_);
    flow.swap(flow_);
  }
  return flow != nullptr ? flow->shadows() : Applier::Shadows();
}

}  // namespace sluice
