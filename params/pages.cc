#include "params/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/mutex.h"

namespace sluice::params {

class Pages::Arena {
 public:
  Arena(size_t page_bytes, MemoryBudget budget)
      : page_bytes_((page_bytes + 63) / 64 * 64), budget_(std::move(budget)) {}

  ~Arena() {
    for (const Mapping& slab : slabs_) munmap(slab.data, slab.size);
    budget_.Refund(bytes_);
  }

  // The page must drop before the arena does.
  absl::StatusOr<Buffer> Take(bool bulk) {
    MutexLock lock(mutex_);
    if (free_.empty()) RETURN_IF_ERROR(AddSlab(bulk));
    std::byte* page = free_.back();
    free_.pop_back();
    return Buffer(page, page_bytes_, Place::Host(),
                  std::shared_ptr<void>(page, [this](std::byte* dropped) { Return(dropped); }));
  }

  uint64_t bytes() const {
    MutexLock lock(mutex_);
    return bytes_;
  }

 private:
  static constexpr size_t kHugePage = 2 * kMiB;

  struct Mapping {
    void* data;
    size_t size;
  };

  void Return(std::byte* page) {
    MutexLock lock(mutex_);
    free_.push_back(page);
  }

  absl::Status AddSlab(bool bulk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // At least 16 pages in a large slab keep its unused end small.
    const size_t large = (16 * page_bytes_ + kHugePage - 1) / kHugePage * kHugePage;
    const bool huge = bytes_ >= large;
    const size_t size = huge ? large : std::max<size_t>(page_bytes_, bytes_);
    RETURN_IF_ERROR(Charge(size));
    // Address space to align in. What stays untouched costs nothing.
    const size_t mapped = size + (huge ? kHugePage : 0);
    void* data = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      budget_.Refund(size);
      return ResourceExhausted("cannot allocate ", FormatBytes(size));
    }
    if (huge) {
      // The last slab is used up by now. Neighbours with the same advice merge, which keeps the
      // process under the kernel's limit on mappings.
      madvise(slabs_.back().data, slabs_.back().size, MADV_HUGEPAGE);
      madvise(data, mapped, bulk ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    }
    slabs_.push_back({data, mapped});
    bytes_ += size;
    if (huge) {
      size_t space = mapped;
      std::align(kHugePage, size, data, space);
    }
    for (size_t i = size / page_bytes_; i-- > 0;) {
      free_.push_back(static_cast<std::byte*>(data) + i * page_bytes_);
    }
    return absl::OkStatus();
  }

  // Leaves a sixteenth of the budget, so that a full server can still train the rows that it has.
  absl::Status Charge(size_t size) const {
    const uint64_t limit = budget_.limit();
    if (const uint64_t used = budget_.used(); used + size > limit - limit / 16) {
      return ResourceExhausted("the table cannot grow: the server has used ", FormatBytes(used),
                               " of ", FormatBytes(limit),
                               "; raise --max-memory, add servers, or let the table evict");
    }
    return budget_.Charge(size);
  }

  const size_t page_bytes_;
  const MemoryBudget budget_;

  mutable Mutex mutex_;
  std::vector<Mapping> slabs_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte*> free_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

Pages::Pages(size_t page_bytes, MemoryBudget budget)
    : arena_(std::make_shared<Arena>(page_bytes, std::move(budget))),
      copies_(nullptr, 0, Place::Host(), std::make_shared<char>()) {}

uint64_t Pages::bytes() const { return arena_->bytes(); }

absl::Status Pages::Append() {
  ASSIGN_OR_RETURN(Buffer page, arena_->Take(bulk_));
  data_.push_back(page.data());
  pages_.push_back(std::move(page));
  return absl::OkStatus();
}

absl::Status Pages::Own(size_t page) {
  if (pages_[page].unique()) return absl::OkStatus();
  ASSIGN_OR_RETURN(Buffer copy, arena_->Take(bulk_));
  std::memcpy(copy.data(), data_[page], copy.size());
  data_[page] = copy.data();
  pages_[page] = std::move(copy);
  return absl::OkStatus();
}

}  // namespace sluice::params
