#pragma once

#include <chrono>
#include <thread>

// Waits without sleeping, for when waking up would cost much of the wait. Both return whether the
// condition came true within `limit`, which is real time even while a test has replaced the Clock.
namespace sluice {

// It keeps the core.
template <typename Condition>
bool Spin(std::chrono::nanoseconds limit, const Condition& condition) {
  const auto until = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= until) return false;
  }
  return true;
}

// It lets other threads have the core, and on a busy machine may not get it back for milliseconds.
template <typename Condition>
bool Poll(std::chrono::nanoseconds limit, const Condition& condition) {
  return Spin(limit, [&] { return condition() || (std::this_thread::yield(), false); });
}

// With this many cores to itself, a process can spare one to wait in these ways for longer.
inline constexpr int kCoresToSpareOne = 8;

}  // namespace sluice
