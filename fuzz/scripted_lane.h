#pragma once

#include <grpcpp/completion_queue.h>

#include <string>
#include <utility>
#include <vector>

#include "core/thread/mutex.h"
#include "fuzz/harness.h"
#include "transport/event_loop.h"
#include "transport/frame.h"
#include "transport/lane.h"

namespace sluice::fuzz {

// Cut into slices of a size that varies with the message.
inline grpc::ByteBuffer InSlices(std::string_view bytes) {
  const size_t size = 1 + bytes.size() % 37 + bytes.size() / 8;
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += size) {
    slices.push_back(SliceOf(ExactCopy(bytes.substr(at, size))));
  }
  return {slices.data(), slices.size()};
}

// It gets no events, but a lane needs one.
inline EventLoop& IdleLoop() {
  static auto* const kLoop =
      new EventLoop(*new GrpcEventQueue(std::make_unique<grpc::CompletionQueue>()));
  return *kLoop;
}

// A stream on which every write succeeds at once.
class ScriptedLane final : public Lane {
 public:
  ScriptedLane() : Lane(IdleLoop()) {}

  void Read(Callback done) override {
    MutexLock lock(mutex_);
    if (!cancelled_) reader_ = std::move(done);
  }
  void Write(grpc::ByteBuffer&& frame, bool, Callback done) override {
    RequireOk(ParseFrame(frame).status());
    done(true);
  }
  void Cancel() override {
    Callback dropped;
    MutexLock lock(mutex_);
    cancelled_ = true;
    dropped.swap(reader_);
  }

  std::string peer() const override { return ""; }

  void Feed(std::string_view frame) {
    Callback reader;
    {
      MutexLock lock(mutex_);
      reader.swap(reader_);
    }
    if (!reader) return;
    received() = InSlices(frame);
    reader(true);
  }

 private:
  Mutex mutex_;
  Callback reader_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice::fuzz
