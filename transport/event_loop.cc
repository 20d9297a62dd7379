#include "transport/event_loop.h"

#include <grpcpp/completion_queue.h>

namespace sluice {

EventLoop::~EventLoop() {
  Grow(1);  // Somebody has to drain the queue.
  std::vector<std::thread> threads;
  {
    MutexLock lock(mutex_);
    while (leases_ > 0) released_.Wait(mutex_);
    threads.swap(threads_);
  }
  queue_.Shutdown();
  for (std::thread& thread : threads) thread.join();
}

void EventLoop::Grow(int threads) {
  MutexLock lock(mutex_);
  while (threads_.size() < threads) {
    threads_.emplace_back([this] {
      void* tag = nullptr;
      for (bool ok = false; queue_.Next(&tag, &ok);) {
        const std::unique_ptr<std::function<void(bool)>> callback(
            static_cast<std::function<void(bool)>*>(tag));
        (*callback)(ok);
      }
    });
  }
}

std::shared_ptr<void> EventLoop::Lease() {
  MutexLock lock(mutex_);
  ++leases_;
  return {this, [this](void*) {
            MutexLock release(mutex_);
            if (--leases_ == 0) released_.NotifyAll();
          }};
}

}  // namespace sluice
