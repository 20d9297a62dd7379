#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sluice {

// The tightest limits of this process's control group and of the groups above it, in version 1 or 2
// of the kernel's interface. A limit that is not set, or cannot be read, is absent.
struct CgroupLimits {
  // `root` goes before every path, so that a test can supply its own /proc and /sys.
  static CgroupLimits Read(const std::string& root = "");

  std::optional<uint64_t> memory_bytes;
  // The CPU quota, rounded up to whole cores.
  std::optional<uint64_t> cores;
};

}  // namespace sluice
