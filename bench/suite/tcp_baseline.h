#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/endpoint.h"
#include "core/thread/thread_pool.h"
#include "sluice/buffer.h"

// Bytes over bare blocking sockets, between memory that is already in place: the wire's own speed.
namespace sluice::bench {

// Serves on a free port of `host`, an IPv4 address, for as long as the process runs.
absl::StatusOr<int> ServeTcp(const std::string& host);

class TcpClient {
 public:
  static absl::StatusOr<std::unique_ptr<TcpClient>> Connect(const HostPort& server, int sockets);
  ~TcpClient();

  // Sends `up` into the server's memory, then reads that memory into `down`, or else waits for one
  // byte. Each socket takes an equal share on its own thread.
  absl::Status Exchange(const Buffer& up, const Buffer& down);
  // One step of SGD at kRate on weights that begin as zeros. The server answers each piece of the
  // gradient as it lands, and works out of place, so that it could still refuse the step at its
  // end. Each socket has one thread that sends, and one that receives.
  absl::Status Step(const Buffer& gradient, const Buffer& weights);

 private:
  explicit TcpClient(int sockets) : pool_(2 * sockets - 1) {}

  std::vector<int> sockets_;
  ThreadPool pool_;
};

}  // namespace sluice::bench
