#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace sluice {

namespace internal {
class Completion;
}

// A call in flight. It finishes exactly once, by its deadline at the latest, and from then on
// leaves the caller's tensors alone. Dropping the handle does not stop it. Thread-safe.
class [[nodiscard]] Pending {
 public:
  explicit Pending(std::shared_ptr<internal::Completion> completion)
      : completion_(std::move(completion)) {}

  absl::Status Wait() const;
  // Returns whether the call has finished.
  bool WaitFor(absl::Duration timeout) const;

  // Runs `callback` when the call finishes, here if it has. It must not block.
  void Then(std::function<void(const absl::Status&)> callback) const;

  // Finishes the call soon, with CANCELLED. A change that has reached a server may still apply.
  void Cancel() const;

  // The version of `name` that the finished call wrote or read, or 0.
  uint64_t version(std::string_view name) const;

 private:
  std::shared_ptr<internal::Completion> completion_;
};

}  // namespace sluice
