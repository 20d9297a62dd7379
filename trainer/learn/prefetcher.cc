#include "trainer/learn/prefetcher.h"

#include <algorithm>

#include "core/status.h"

namespace sluice::trainer {
namespace {

constexpr int64_t kStride = 16;

absl::StatusOr<StepInput> ReadStep(data::BatchReader& reader, int64_t step, int places) {
  const int64_t per_epoch = reader.steps_per_epoch();
  ASSIGN_OR_RETURN(const data::Batch batch, reader.Read(step / per_epoch, step % per_epoch));
  return MakeInput(batch, places);
}

// A reader loads a whole window of the file to read any row of it. A turn is therefore as long as a
// window, where memory allows, so that few readers load each window.
int64_t StepsInATurn(std::vector<data::BatchReader>& readers) {
  constexpr size_t kMaxTurnBytes = 16 * kMiB;
  if (readers.size() == 1) return 1;
  const absl::StatusOr<data::Batch> batch = readers.front().Read(0, 0);
  if (!batch.ok()) return 1;  // The reader's thread meets the error again, and reports it.
  const size_t bytes = batch->ids.buffer().size() + batch->dense.buffer().size() + kKiB;
  return std::max<int64_t>(1,
                           std::min<int64_t>(data::BatchOptions().window_rows / batch->global_rows,
                                             kMaxTurnBytes / bytes));
}

}  // namespace

Prefetcher::Prefetcher(std::vector<data::BatchReader> readers, int places, int64_t begin,
                       int64_t end)
    : readers_(std::move(readers)),
      places_(places),
      end_(end),
      turn_(StepsInATurn(readers_)),
      round_(turn_ * static_cast<int64_t>(readers_.size())),
      next_(begin),
      horizon_(begin + round_ + 2 * kStride) {
  for (data::BatchReader& reader : readers_) {
    threads_.emplace_back([this, &reader, begin] { Work(reader, begin); });
    begin += turn_;
  }
}

Prefetcher::~Prefetcher() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_room_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

absl::StatusOr<StepInput> Prefetcher::Next() {
  MutexLock lock(mutex_);
  while (!ready_.contains(next_)) has_input_.Wait(mutex_);
  auto taken = ready_.extract(next_++);
  if (horizon_ - next_ <= round_ + kStride) {
    horizon_ += kStride;
    has_room_.NotifyAll();
  }
  return std::move(taken.mapped());
}

void Prefetcher::Work(data::BatchReader& reader, int64_t first) {
  for (int64_t done = 0;; ++done) {
    const int64_t step = first + done / turn_ * round_ + done % turn_;
    if (step >= end_ || !AwaitRoom(step)) return;
    absl::StatusOr<StepInput> input = ReadStep(reader, step, places_);
    MutexLock lock(mutex_);
    ready_.emplace(step, std::move(input));
    if (step == next_) has_input_.NotifyOne();
  }
}

bool Prefetcher::AwaitRoom(int64_t step) {
  MutexLock lock(mutex_);
  while (step >= horizon_ && !stopping_) has_room_.Wait(mutex_);
  return !stopping_;
}

}  // namespace sluice::trainer
