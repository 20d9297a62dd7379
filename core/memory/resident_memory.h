#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/descriptor.h"

namespace sluice {

// Tells how much of this process is in memory, cheaply enough to ask every millisecond.
class ResidentMemory {
 public:
  // 0 if /proc cannot be read.
  uint64_t bytes() const {
    std::array<char, 128> text = {};
    if (pread(file_.get(), text.data(), text.size() - 1, 0) <= 0) return 0;
    char* second = nullptr;
    std::strtoull(text.data(), &second, 10);
    return std::strtoull(second, nullptr, 10) * sysconf(_SC_PAGESIZE);
  }

 private:
  const Descriptor file_{open("/proc/self/statm", O_RDONLY | O_CLOEXEC)};
};

}  // namespace sluice
