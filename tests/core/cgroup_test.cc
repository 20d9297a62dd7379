#include "core/cgroup.h"

#include <filesystem>
#include <fstream>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

class Cgroup : public ::testing::Test {
 protected:
  void Write(const std::string& file, const std::string& text) {
    const std::filesystem::path path = Root() + file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  }
  CgroupLimits Read() { return CgroupLimits::Read(Root()); }

 private:
  std::string Root() { return folder_ / "root"; }

  TempDir folder_;
};

TEST_F(Cgroup, TheTightestLimitAboveANestedGroupCounts) {
  Write("/proc/self/cgroup", "0::/slurm/job_7/step_0");
  Write("/proc/self/mountinfo",
        "25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw");
  Write("/sys/fs/cgroup/slurm/memory.max", "9000");
  Write("/sys/fs/cgroup/slurm/cpu.max", "250000 100000");
  Write("/sys/fs/cgroup/slurm/job_7/memory.max", "5000");
  Write("/sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max");
  Write("/sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "max 100000");
  Write("/sys/fs/cgroup/slurm/job_8/memory.max", "1000");
  EXPECT_EQ(Read().memory_bytes, 5000);
  EXPECT_EQ(Read().cores, 3);
}

TEST_F(Cgroup, VersionOneIsReadWhereAContainerMountsItsOwnPart) {
  Write("/proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/a/inner\n2:cpu,cpuacct:/docker/a");
  Write("/proc/self/mountinfo",
        "31 30 0:27 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "32 30 0:28 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  Write("/sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "7000");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Read().memory_bytes, 7000);
  EXPECT_EQ(Read().cores, 1);
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(Read().cores, std::nullopt);
}

TEST_F(Cgroup, WithoutTheFilesThereIsNoLimit) {
  EXPECT_EQ(Read().memory_bytes, std::nullopt);
  EXPECT_EQ(Read().cores, std::nullopt);
}

}  // namespace
}  // namespace sluice::test
