#include "tests/support/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "absl/time/clock.h"
#include "core/text.h"
#include "core/thread/mutex.h"

namespace sluice::test {
namespace {

constexpr absl::Duration kProcessPollPeriod = absl::Milliseconds(5);

std::vector<std::string> MergeEnvironment(const Environment& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!changes.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : changes) {
    if (!value.empty()) entries.push_back(Cat(name, "=", value));
  }
  return entries;
}

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

void Redirect(int target, const char* path, int flags) {
  const int file = open(path, flags, 0600);
  if (file == target) return;
  dup2(file, target);
  close(file);
}

}  // namespace

// Output goes to files, not pipes, so a child never blocks on a test that is not reading.
Process::Process(std::vector<std::string> command, const Environment& environment) {
  std::vector<std::string> entries = MergeEnvironment(environment);
  const std::vector<char*> argv = NullTerminated(command);
  const std::vector<char*> envp = NullTerminated(entries);
  const std::string out = folder_ / "out";
  const std::string err = folder_ / "err";
  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot start " + command.front());
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A shell ignores SIGINT in background jobs, and children would inherit that.
  std::signal(SIGINT, SIG_DFL);
  Redirect(STDIN_FILENO, "/dev/null", O_RDONLY);
  Redirect(STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT | O_APPEND);
  Redirect(STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT | O_APPEND);
  execvpe(argv.front(), argv.data(), envp.data());
  _exit(127);
}

Process::~Process() {
  if (status_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Process::Running() {
  int raw = 0;
  if (!status_ && waitpid(pid_, &raw, WNOHANG) == pid_) {
    status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
  }
  return !status_;
}

void Process::Signal(int signal) {
  if (Running()) kill(pid_, signal);
}

absl::StatusOr<int> Process::Wait(absl::Duration timeout) {
  for (const Deadline deadline = After(timeout); Running(); absl::SleepFor(kProcessPollPeriod)) {
    if (Clock::now() < deadline) continue;
    return DeadlineExceeded("still running after ", FormatSeconds(timeout), ":\n", output());
  }
  return *status_;
}

absl::StatusOr<std::string> Process::WaitForLine(const std::string& text, absl::Duration timeout) {
  for (const Deadline deadline = After(timeout);; absl::SleepFor(kProcessPollPeriod)) {
    const bool running = Running();
    for (const std::string& stream : {out(), err()}) {
      std::istringstream lines(stream);
      for (std::string line; std::getline(lines, line) && !lines.eof();) {
        if (line.find(text) != std::string::npos) return line;
      }
    }
    if (!running) return Aborted("ended with ", *status_, " before ", Quote(text), ":\n", output());
    if (Clock::now() > deadline) return DeadlineExceeded("no ", Quote(text), " in:\n", output());
  }
}

std::string Process::out() const { return ReadFile(folder_ / "out"); }

std::string Process::err() const { return ReadFile(folder_ / "err"); }

Finished RunProcess(std::vector<std::string> command, const Environment& environment,
                    absl::Duration timeout) {
  Process process(std::move(command), environment);
  const int status = Must(process.Wait(timeout));
  return {status, process.out(), process.err()};
}

std::string ReadFile(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void WriteFile(const std::string& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes).flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace sluice::test
