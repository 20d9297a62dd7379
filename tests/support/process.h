#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tests/support/testing.h"

namespace sluice::test {

// Added to the test's own environment. An empty value unsets the variable.
using Environment = std::map<std::string, std::string>;

inline constexpr absl::Duration kProcessTimeout = absl::Seconds(120);

// A child process whose output is captured. It is killed on destruction, and when the thread that
// started it ends. Not thread-safe.
class Process {
 public:
  // `command` starts with the program's path, or its name on PATH. If that cannot be run, the
  // status is 127.
  explicit Process(std::vector<std::string> command, const Environment& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  bool Running();
  // Does nothing once the process has ended.
  void Signal(int signal);

  // The exit status, or 128 plus the signal that killed it. The error quotes the output.
  absl::StatusOr<int> Wait(absl::Duration timeout = kProcessTimeout);
  // The first whole line with `text` in it, from either stream. Fails if the process ends first.
  absl::StatusOr<std::string> WaitForLine(const std::string& text,
                                          absl::Duration timeout = kProcessTimeout);

  // What it has written so far.
  std::string out() const;
  std::string err() const;
  std::string output() const { return out() + err(); }

 private:
  TempDir folder_;
  pid_t pid_ = -1;
  std::optional<int> status_;
};

struct Finished {
  int status = 0;
  std::string out;
  std::string err;
};

// Runs a program to its end. A timeout throws, which fails the test.
Finished RunProcess(std::vector<std::string> command, const Environment& environment = {},
                    absl::Duration timeout = kProcessTimeout);

std::string ReadFile(const std::string& path);
void WriteFile(const std::string& path, const std::string& bytes);

}  // namespace sluice::test
