#include "core/cgroup.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

namespace sluice {
namespace {

bool ListsController(const std::string& commas, const std::string& controller) {
  return ("," + commas + ",").find("," + controller + ",") != std::string::npos;
}

// The process's group in the hierarchy of a version 1 controller, or with "" in that of version 2.
// It has no slash at its end.
std::optional<std::string> OwnGroup(const std::string& root, const std::string& controller) {
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (ListsController(controllers, controller)) return path == "/" ? "" : path;
  }
  return std::nullopt;
}

// The folders of that group and of the groups above it, as far up as they are mounted.
std::vector<std::string> GroupFolders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  const std::optional<std::string> group = OwnGroup(root, controller);
  if (!group) return folders;
  std::ifstream lines(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    std::string skipped, top, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> top >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    const bool wanted = controller.empty()
                            ? type == "cgroup2"
                            : type == "cgroup" && ListsController(options, controller);
    if (!wanted) continue;
    // A container often has only its own part of the hierarchy mounted.
    if (top == "/") top.clear();
    if (!(*group + "/").starts_with(top + "/")) continue;
    mount_point.insert(0, root);
    for (std::string below = group->substr(top.size());; below.resize(below.rfind('/'))) {
      folders.push_back(mount_point + below);
      if (below.empty()) break;
    }
  }
  return folders;
}

void Tighten(std::optional<uint64_t>& limit, int64_t amount, int64_t unit = 1) {
  if (amount <= 0 || unit <= 0) return;
  limit = std::min<uint64_t>(limit.value_or(UINT64_MAX), (amount - 1) / unit + 1);
}

// 0 for a file that is missing or says "max".
int64_t FirstNumberIn(const std::string& path) {
  int64_t number = 0;
  std::ifstream(path) >> number;
  return number;
}

}  // namespace

CgroupLimits CgroupLimits::Read(const std::string& root) {
  CgroupLimits limits;
  for (const std::string& folder : GroupFolders(root, "")) {
    Tighten(limits.memory_bytes, FirstNumberIn(folder + "/memory.max"));
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder + "/cpu.max") >> quota >> period;
    Tighten(limits.cores, quota, period);
  }
  for (const std::string& folder : GroupFolders(root, "memory")) {
    Tighten(limits.memory_bytes, FirstNumberIn(folder + "/memory.limit_in_bytes"));
  }
  for (const std::string& folder : GroupFolders(root, "cpu")) {
    Tighten(limits.cores, FirstNumberIn(folder + "/cpu.cfs_quota_us"),
            FirstNumberIn(folder + "/cpu.cfs_period_us"));
  }
  return limits;
}

}  // namespace sluice
