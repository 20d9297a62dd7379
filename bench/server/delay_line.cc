// Joins two new TUN devices, and holds each packet between them for a fixed time. It stands in for
// netem, which not every kernel has. bench/peers/long_link.py moves the devices into namespaces.
//
//   delay_line DEVICE DEVICE MICROSECONDS      (runs until standard input closes)

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

int OpenTun(const char* name) {
  ifreq request{};
  // With the header and offloads, packets of 64 KiB pass whole and nobody sums their bytes.
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  const int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
      ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    std::perror("cannot make a TUN device");
    std::exit(1);
  }
  return fd;
}

[[noreturn]] void Forward(int from, int to, Clock::duration delay) {
  std::deque<std::pair<Clock::time_point, std::string>> held;
  std::string packet(1 << 17, '\0');
  while (true) {
    for (; !held.empty() && held.front().first <= Clock::now(); held.pop_front()) {
      // A device that is not up yet refuses the packet, which is then lost.
      [[maybe_unused]] const ssize_t sent =
          write(to, held.front().second.data(), held.front().second.size());
    }
    if (const ssize_t size = read(from, packet.data(), packet.size()); size > 0) {
      held.emplace_back(Clock::now() + delay, packet.substr(0, size));
      continue;
    }
    const std::chrono::nanoseconds left = held.empty() ? delay : held.front().first - Clock::now();
    const timespec timeout = {0, std::max<long>(left.count(), 0)};
    pollfd readable = {from, POLLIN};
    ppoll(&readable, 1, &timeout, nullptr);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return std::fputs("usage: delay_line DEVICE DEVICE MICROSECONDS\n", stderr), 2;
  const int a = OpenTun(argv[1]);
  const int b = OpenTun(argv[2]);
  const std::chrono::microseconds delay(std::atoi(argv[3]));
  std::thread(Forward, a, b, delay).detach();
  std::thread(Forward, b, a, delay).detach();
  std::puts("ready");
  std::fflush(stdout);
  while (std::getchar() != EOF) {
  }
  std::_Exit(0);
}
