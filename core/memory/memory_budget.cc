#include "core/memory/memory_budget.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

uint64_t MemoryBudget::MachineBytes() {
  uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (uint64_t limit = 0; std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

absl::Status MemoryBudget::Charge(uint64_t bytes) const {
  uint64_t used = state_->used;
  do {
    if (bytes > state_->limit - used) {
      return ResourceExhausted("the server needs ", FormatBytes(bytes), " more but has used ",
                               FormatBytes(used), " of ", FormatBytes(state_->limit),
                               "; raise --max-memory or add servers");
    }
  } while (!state_->used.compare_exchange_weak(used, used + bytes));
  return absl::OkStatus();
}

absl::StatusOr<Buffer> MemoryBudget::Allocate(size_t size) const {
  struct Charged {
    Charged(MemoryBudget from, Buffer bytes) : budget(std::move(from)), buffer(std::move(bytes)) {}
    ~Charged() { budget.Refund(buffer.size()); }

    MemoryBudget budget;
    Buffer buffer;
  };
  RETURN_IF_ERROR(Charge(size));
  absl::StatusOr<Buffer> buffer = Buffer::Allocate(size);
  if (!buffer.ok()) {
    Refund(size);
    return buffer;
  }
  auto owner = std::make_shared<Charged>(*this, *std::move(buffer));
  return Buffer(owner->buffer.data(), size, Place::Host(), owner);
}

}  // namespace sluice
