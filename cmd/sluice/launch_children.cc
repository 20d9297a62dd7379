#include "cmd/sluice/launch_children.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "core/status.h"
#include "core/text.h"

namespace sluice::launch {
namespace {

// The signal that the process inside RunGuarded gets when the launcher itself dies.
constexpr int kLauncherDied = SIGUSR2;
constexpr size_t kMaxLineBytes = 64 << 10;

sigset_t WatchedSignals() {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, kLauncherDied}) sigaddset(&set, signal);
  // Under nohup, a hang-up must stay ignored.
  struct sigaction hang_up {};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&set, SIGHUP);
  return set;
}

int ShellStatus(int raw) { return WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw); }

// For a fresh child: leaves the parent's process group, and gets `signal` when the parent dies.
void FollowParent(pid_t parent, int signal) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, signal);
  if (getppid() != parent) _exit(1);
}

std::vector<pid_t> OwnChildren() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    siginfo_t about{};
    if (pid > 0 && waitid(P_PID, pid, &about, WEXITED | WNOHANG | WNOWAIT) == 0) {
      children.push_back(pid);
    }
  }
  return children;
}

// This process is a subreaper, so each round of deaths hands it the next generation, even those
// that left their process group.
void KillDescendants(const std::vector<pid_t>& spared = {}) {
  for (bool found = true; found;) {
    found = false;
    for (const pid_t pid : OwnChildren()) {
      if (std::count(spared.begin(), spared.end(), pid) > 0 || kill(pid, SIGKILL) != 0) continue;
      waitpid(pid, nullptr, 0);
      found = true;
    }
  }
}

// Runs in a fresh child. Returns errno if the program cannot be run.
int Execute(std::vector<std::string>& command, const Variables& variables, int out, int err) {
  for (const int signal : {SIGINT, SIGPIPE}) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  for (const auto& [name, value] : variables) {
    value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }
  std::vector<char*> argv(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  execvp(argv[0], argv.data());
  return errno;
}

}  // namespace

absl::StatusOr<int> RunGuarded(const std::function<int()>& body) {
  std::signal(SIGCHLD, SIG_DFL);
  const sigset_t watched = WatchedSignals();
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A shell that execs the launcher leaves it children that are no part of the job.
  const std::vector<pid_t> inherited = OwnChildren();
  const pid_t launcher = getpid();
  const pid_t guarded = fork();
  if (guarded < 0) return ResourceExhausted("cannot start a process: ", std::strerror(errno));
  if (guarded == 0) {
    FollowParent(launcher, kLauncherDied);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (const int signal : {SIGPIPE, SIGTTOU}) std::signal(signal, SIG_IGN);
    _exit(body());
  }
  int raw = 0;
  while (waitpid(guarded, &raw, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&watched, nullptr);
    if (signal > 0 && signal != SIGCHLD) kill(guarded, signal);
  }
  if (WIFSIGNALED(raw)) KillDescendants(inherited);
  return ShellStatus(raw);
}

std::string Child::DescribeEnd() const {
  if (!signalled) return Cat("exited with status ", *status);
  return Cat("was killed by signal ", *status - 128, " (", strsignal(*status - 128), ")");
}

Children::Children() {
  const sigset_t watched = WatchedSignals();
  signals_ = signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK);
}

Children::~Children() {
  for (const Child& child : children_) Signal(child, SIGKILL);
  KillDescendants();
  for (Child& child : children_) {
    Drain(child);
    for (const Child::Output& output : child.outputs) close(output.pipe);
  }
  close(signals_);
}

absl::StatusOr<const Child*> Children::Start(std::string name, std::vector<std::string> command,
                                             const Variables& variables, bool silent) {
  // Standard output, standard error, and the errno of a failed exec.
  std::array<std::array<int, 2>, 3> pipes{};
  bool piped = true;
  for (std::array<int, 2>& ends : pipes) piped = piped && pipe2(ends.data(), O_CLOEXEC) == 0;
  const pid_t parent = getpid();
  const pid_t pid = piped ? fork() : -1;
  if (pid < 0) return ResourceExhausted("cannot start ", name, ": ", std::strerror(errno));
  int error = 0;
  if (pid == 0) {
    FollowParent(parent, SIGKILL);
    error = Execute(command, variables, pipes[0][1], pipes[1][1]);
    _exit(write(pipes[2][1], &error, sizeof error) > 0 ? 127 : 1);
  }
  for (const std::array<int, 2>& ends : pipes) close(ends[1]);
  const bool failed = read(pipes[2][0], &error, sizeof error) > 0;
  close(pipes[2][0]);
  Child& child =
      children_.emplace_back(Child{.name = std::move(name), .pid = pid, .silent = silent});
  for (size_t stream = 0; stream < 2; ++stream) {
    child.outputs[stream].pipe = pipes[stream][0];
    fcntl(pipes[stream][0], F_SETFL, O_NONBLOCK);
  }
  if (failed) return NotFound("cannot run ", Quote(command[0]), ": ", std::strerror(error));
  return &child;
}

void Children::Poll(Deadline deadline) {
  std::vector<pollfd> watched;
  for (const Child& child : children_) {
    for (const Child::Output& output : child.outputs) watched.push_back({output.pipe, POLLIN, 0});
  }
  watched.push_back({signals_, POLLIN, 0});
  // Write may have consumed the SIGCHLD of a child that ended, so look for ended children before
  // sleeping as well as after.
  const size_t ended_before = ended_.size();
  Reap();
  const int64_t wait = std::clamp<int64_t>(absl::ToInt64Milliseconds(Until(deadline)) + 1, 0, 1000);
  poll(watched.data(), watched.size(), ended_.size() > ended_before ? 0 : static_cast<int>(wait));
  for (size_t i = 0; i + 1 < watched.size(); ++i) {
    if (watched[i].revents != 0) Forward(children_[i / 2], i % 2);
  }
  ReadSignals();
  Reap();
}

void Children::Signal(const Child& child, int signal) {
  if (child.status) return;
  kill(-child.pid, signal);
  // A stopped process handles nothing until it continues. In a running one, SIGCONT would discard
  // the SIGSTOP that a debugger or LeakSanitizer waits for as it attaches.
  siginfo_t stop{};
  waitid(P_PID, child.pid, &stop, WSTOPPED | WNOHANG | WNOWAIT);
  if (stop.si_pid != 0) kill(-child.pid, SIGCONT);
}

void Children::Say(const std::string& line) { Write(STDERR_FILENO, Cat("[launch] ", line, "\n")); }

void Children::ReadSignals() {
  for (signalfd_siginfo about{}; read(signals_, &about, sizeof about) > 0;) {
    const int signal = static_cast<int>(about.ssi_signo);
    if (signal == SIGCHLD) continue;
    if (stop_signal_ == 0) {
      stop_signal_ = signal;
      stop_time_ = Clock::now();
    }
    // Tools such as timeout(1) send one request twice in a row.
    impatient_ |= signal == kLauncherDied || Since(stop_time_) > absl::Milliseconds(100);
  }
}

void Children::Reap() {
  int raw = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &raw, WNOHANG)) > 0;) {
    for (Child& child : children_) {
      if (child.pid != pid || child.status) continue;
      child.status = ShellStatus(raw);
      child.signalled = WIFSIGNALED(raw);
      ended_.push_back(&child);
      Drain(child);
    }
  }
}

bool Children::Forward(Child& child, size_t stream) {
  Child::Output& output = child.outputs[stream];
  if (output.pipe < 0) return false;
  std::array<char, kMaxLineBytes> bytes;
  const ssize_t size = read(output.pipe, bytes.data(), bytes.size());
  if (size < 0) return false;
  std::string& text = output.partial_line.append(bytes.data(), size);
  if (size == 0) close(std::exchange(output.pipe, -1));
  if (size == 0 && !text.empty() && text.back() != '\n') text += '\n';
  // Progress bars end their lines with a carriage return alone.
  std::string lines;
  size_t begin = 0;
  for (size_t end = 0; (end = text.find_first_of("\r\n", begin)) != std::string::npos;) {
    end += text.compare(end, 2, "\r\n") == 0 ? 2 : 1;
    lines.append("[").append(child.name).append("] ").append(text, begin, end - begin);
    begin = end;
  }
  text.erase(0, begin);
  if (text.size() >= kMaxLineBytes)
    lines += Cat("[", child.name, "] ", std::exchange(text, ""), "\n");
  if (!child.silent) Write(stream == 0 ? STDOUT_FILENO : STDERR_FILENO, lines);
  return size > 0;
}

// Forwards what is left of the child's output. The amount is bounded, because a descendant may
// still be writing.
void Children::Drain(Child& child) {
  for (size_t stream = 0; stream < 2; ++stream) {
    for (int reads = 0; reads < 32 && Forward(child, stream);) ++reads;
  }
}

// A reader that has stalled holds the job back, but must not keep it from stopping.
void Children::Write(int descriptor, std::string_view text) {
  while (!text.empty()) {
    pollfd writable = {descriptor, POLLOUT, 0};
    if (poll(&writable, 1, impatient_ ? 0 : 200) == 0) {
      ReadSignals();
      if (stop_signal_ != 0) return;
      continue;
    }
    const ssize_t written = write(descriptor, text.data(), std::min<size_t>(text.size(), PIPE_BUF));
    if (written < 0 && errno != EAGAIN && errno != EINTR) return;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

}  // namespace sluice::launch
