#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "collective/socket.h"
#include "sluice/communicator.h"
#include "tests/support/testing.h"

#define SKIP_WITHOUT_GLOO() \
  if (!SLUICE_WITH_GLOO) GTEST_SKIP() << "this build has no Gloo"

namespace sluice::test {

// Loopback endpoints that a server can bind, and that nothing else is given meanwhile.
class ReservedEndpoints {
 public:
  explicit ReservedEndpoints(int count);

  const std::vector<std::string>& all() const { return endpoints_; }

 private:
  std::vector<Descriptor> sockets_;
  std::vector<std::string> endpoints_;
};

struct RingSetup {
  enum Way { kPserver, kEndpoints };

  // A letter for each rank: 'c' for the CPU, 'g' for GPU 0.
  std::string devices;
  Way way = kPserver;
  // Each rank's node, as a letter. If given, the ring is heterogeneous.
  std::string nodes;
  int places = 1;
};

std::ostream& operator<<(std::ostream& out, const RingSetup& setup);

// A test whose ranks are processes.
class RingTest : public ::testing::TestWithParam<RingSetup> {
 protected:
  void SetUp() override;

  // Starts the present test again for each rank, and there calls `body`. The test passes if they
  // all do, apart from `victims`, which may die or freeze.
  static void RunRanks(const std::function<void(CommunicatorOptions)>& body,
                       const std::vector<int>& victims = {});

  static int world() { return static_cast<int>(GetParam().devices.size()); }
};

}  // namespace sluice::test
