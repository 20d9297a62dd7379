#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice::bench {

inline constexpr int64_t kRowWidth = 16;
inline constexpr float kRate = 0.5;

// Serves baseline.proto on a free port of `host` until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> ServeProtobuf(const std::string& host, int& port);

// Its client, with generated stubs. It keeps its messages between calls, so that their memory is
// reused. Buffers may be on a GPU.
class ProtobufClient {
 public:
  explicit ProtobufClient(const std::string& address);
  ~ProtobufClient();

  absl::Status Put(const std::string& name, const Buffer& from);
  absl::Status Get(const std::string& name, const Buffer& to);
  absl::Status PullRows(const Buffer& ids, const Buffer& to);
  absl::Status PushRows(const Buffer& ids, const Buffer& gradient);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace sluice::bench
