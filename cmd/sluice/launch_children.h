#pragma once

#include <sys/types.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"

namespace sluice::launch {

// Changes to the environment that a child inherits. An empty value unsets the variable.
using Variables = std::map<std::string, std::string>;

// Runs `body` in a child process, passes SIGINT, SIGTERM and SIGHUP on to it, and returns its exit
// status. Whichever of the two dies first, the other ends every descendant, so even SIGKILL leaves
// no orphan. Call it while the process has one thread.
absl::StatusOr<int> RunGuarded(const std::function<int()>& body);

struct Child {
  struct Output {
    int pipe = -1;
    std::string partial_line;
  };

  // Such as "exited with status 3".
  std::string DescribeEnd() const;

  std::string name;
  pid_t pid = -1;
  // Once it has ended: the exit status, or 128 plus the signal that killed it.
  std::optional<int> status;
  bool signalled = false;
  // Its output is dropped.
  bool silent = false;
  // Standard output and standard error.
  std::array<Output, 2> outputs;
};

// The processes of one attempt at a job, each in its own process group. Their output is passed on
// line by line, after their names. For use inside RunGuarded, one set at a time.
class Children {
 public:
  Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  // Kills what is left, descendants included.
  ~Children();

  // Fails if the program cannot be run. The child lasts as long as this set.
  absl::StatusOr<const Child*> Start(std::string name, std::vector<std::string> command,
                                     const Variables& variables, bool silent = false);

  // Passes output on. Returns after anything has happened, or at the deadline.
  void Poll(Deadline deadline);
  // Signals the child's process group, unless it has ended.
  static void Signal(const Child& child, int signal);

  // In the order in which they ended.
  const std::vector<const Child*>& ended() const { return ended_; }
  // The first signal that asked the launcher to stop, or 0.
  int stop_signal() const { return stop_signal_; }
  // Whether the user asked twice, or the launcher was killed.
  bool impatient() const { return impatient_; }

  // Writes one of the launcher's own lines.
  void Say(const std::string& line);

 private:
  void ReadSignals();
  void Reap();
  // Returns whether there was anything to read.
  bool Forward(Child& child, size_t stream);
  void Drain(Child& child);
  void Write(int descriptor, std::string_view text);

  int signals_;
  std::deque<Child> children_;
  std::vector<const Child*> ended_;
  int stop_signal_ = 0;
  Clock::time_point stop_time_;
  bool impatient_ = false;
};

}  // namespace sluice::launch
