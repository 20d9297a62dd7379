#include "params/page_list.h"

#include <cstring>
#include <span>
#include <utility>

#include "core/status.h"

namespace sluice::params {
namespace {

// Each page's reference count is in a cache line of its own, so loops load this many ahead.
constexpr size_t kPagesAhead = 16;

template <typename Visit>
void ForEachPage(std::span<std::byte* const> pages, const Visit& visit) {
  for (size_t ahead = 0; ahead < pages.size() + kPagesAhead; ++ahead) {
    if (ahead < pages.size()) PageAllocator::Prefetch(pages[ahead]);
    if (ahead >= kPagesAhead) visit(pages[ahead - kPagesAhead]);
  }
}

}  // namespace

PageList::PageList(const PageList& other)
    : pages_(other.pages_, other.pages_.get_allocator()),
      allocator_(other.allocator_),
      may_share_(true) {
  ForEachPage(pages_, [](std::byte* page) { PageAllocator::AddReference(page); });
}

PageList::~PageList() {
  ForEachPage(pages_, [this](std::byte* page) { allocator_.Release(page); });
}

absl::Status PageList::Append(size_t bytes) {
  ASSIGN_OR_RETURN(std::byte * page, allocator_.Allocate(bytes));
  pages_.push_back(page);
  return absl::OkStatus();
}

absl::Status PageList::Reallocate(size_t page, size_t bytes) {
  ASSIGN_OR_RETURN(std::byte * moved, allocator_.Allocate(bytes));
  std::memcpy(moved, pages_[page], PageAllocator::SizeOf(pages_[page]));
  allocator_.Release(std::exchange(pages_[page], moved));
  return absl::OkStatus();
}

absl::Status PageList::MakeAllWritable() {
  if (!may_share_) return absl::OkStatus();
  for (size_t page = 0; page < pages_.size(); ++page) RETURN_IF_ERROR(MakeWritable(page));
  may_share_ = false;
  return absl::OkStatus();
}

}  // namespace sluice::params
