#include "server/rpc/health.h"

#include <algorithm>
#include <array>

#include "core/status.h"
#include "serde/slices.h"

namespace sluice {
namespace {

enum ServingStatus : uint8_t { kServing = 1, kNotServing = 2, kServiceUnknown = 3 };

// The oldest watch is ended to make room, and its client starts a new one.
constexpr size_t kMaxWatchers = 1024;

// Both messages have one field, number 1. Coding them by hand keeps the schema, which many programs
// link too, out of the library.
grpc::ByteBuffer HealthReply(ServingStatus status) {
  const std::array<uint8_t, 2> bytes = {0x08, status};
  const grpc::Slice slice(bytes.data(), bytes.size());
  return {&slice, 1};
}

std::string AskedService(const grpc::ByteBuffer& request) {
  SliceReader reader(request);
  uint64_t tag = 0;
  uint64_t size = 0;
  if (!reader.ReadVarint(tag) || tag != 0x0a || !reader.ReadVarint(size)) return "";
  std::string name(std::min<uint64_t>({size, reader.remaining(), 256}), '\0');
  reader.Read(name.data(), name.size());
  return name;
}

}  // namespace

void Health::Accept(const std::string& method, const std::shared_ptr<GrpcServerLane>& lane) {
  lane->ReadRequest([this, lane, watch = method == "Watch"] { Answer(watch, lane); });
}

void Health::Answer(bool watch, const std::shared_ptr<GrpcServerLane>& lane) {
  const std::string name = AskedService(lane->received());
  lane->received().Clear();
  const bool known =
      name.empty() || std::find(services_.begin(), services_.end(), name) != services_.end();
  MutexLock lock(mutex_);
  const ServingStatus status = !known                 ? kServiceUnknown
                               : serving_ && ready_() ? kServing
                                                      : kNotServing;
  if (!watch && !known) return lane->Finish(NotFound("unknown service"));
  // Ending a watch has its client ask again.
  if (!watch || status == kNotServing) return lane->Finish(HealthReply(status));
  lane->Write(HealthReply(status), false, [this, lane](bool ok) {
    if (!ok) return;
    MutexLock watching(mutex_);
    if (!serving_) return lane->Finish(HealthReply(kNotServing));
    watchers_.push_back(lane);
    if (watchers_.size() <= kMaxWatchers) return;
    watchers_.front()->Finish(Unavailable("too many watches"));
    watchers_.pop_front();
  });
}

void Health::Drain() {
  MutexLock lock(mutex_);
  serving_ = false;
  for (const auto& lane : watchers_) lane->Finish(HealthReply(kNotServing));
  watchers_.clear();
}

}  // namespace sluice
