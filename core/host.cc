#include "core/host.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "core/hash.h"
#include "core/status.h"

namespace sluice {

std::string HostId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unreadable;
  const std::string processes = std::filesystem::read_symlink("/proc/self/ns/pid", unreadable);
  return Cat(HashBytes(Cat(boot, processes, geteuid())));
}

}  // namespace sluice
