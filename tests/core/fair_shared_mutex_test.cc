#include "core/thread/fair_shared_mutex.h"

#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(FairSharedMutex, AWriterGetsInAmongReadersThatNeverAllLeave) {
  FairSharedMutex mutex;
  int first = 0;
  int second = 0;
  std::atomic<bool> done = false;
  std::vector<std::jthread> readers(3);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      while (!done) {
        const std::shared_lock lock(mutex);
        const int seen = first;
        std::this_thread::yield();
        EXPECT_EQ(second, seen);
      }
    });
  }
  for (int i = 0; i < 200; ++i) {
    const std::unique_lock lock(mutex);
    ++first;
    std::this_thread::yield();
    ++second;
  }
  done = true;
}

TEST(FairSharedMutex, StillExcludesAfterItsCountersWrapAndUnlocksOnAnyThread) {
  FairSharedMutex mutex;
  for (int i = 0; i < 200'000; ++i) {
    { const std::unique_lock lock(mutex); }
    const std::shared_lock lock(mutex);
  }
  int value = 0;
  mutex.lock();
  const std::jthread other([&] {
    value = 7;
    mutex.unlock();
  });
  const std::shared_lock lock(mutex);
  EXPECT_EQ(value, 7);
}

}  // namespace
}  // namespace sluice::test
