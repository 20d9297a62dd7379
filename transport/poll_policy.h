#pragma once

#include <algorithm>

namespace sluice {

// Decides whether a thread polls briefly for its next event before it sleeps. Polling saves a
// wake-up while events come in quick succession, and wastes a core when they do not, or when their
// sender needs that core. So it begins after a run of quick events, and each time that it stops
// paying almost at once, it takes a run twice as long.
class PollPolicy {
 public:
  static constexpr int kShortestRun = 8;
  static constexpr int kLongestRun = 4096;
  // Polling has paid once it has caught this many events.
  static constexpr int kWorthwhile = 16;

  bool polls() const { return quick_events_ >= run_; }

  // `quick` says whether the event came within the time that a poll lasts.
  void Record(bool quick) {
    if (quick) {
      quick_events_ = std::min(quick_events_ + 1, run_ + kWorthwhile);
      return;
    }
    if (polls()) {
      run_ = quick_events_ == run_ + kWorthwhile ? kShortestRun : std::min(2 * run_, kLongestRun);
    }
    quick_events_ = 0;
  }

 private:
  int quick_events_ = 0;
  int run_ = kShortestRun;
};

}  // namespace sluice
