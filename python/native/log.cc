// Keeps the library's log lines until a Python thread takes them, since Sluice's own threads never
// take the GIL.

#include "core/log.h"

#include <atomic>
#include <cstdio>

#include "core/thread/mutex.h"
#include "python/native/binding.h"

namespace sluice::python {
namespace {

// Beyond these, nobody is reading.
constexpr size_t kMostWaitingLines = 10000;

struct LogLines {
  Mutex mutex;
  CondVar arrived;
  std::vector<std::pair<bool, std::string>> lines ABSL_GUARDED_BY(mutex);
  std::atomic<bool> any = false;
};

// It is never destroyed, because threads may log while the process exits.
LogLines& WaitingLines() {
  static auto* const waiting = new LogLines;
  return *waiting;
}

void KeepLine(bool warning, const std::string& line) {
  LogLines& waiting = WaitingLines();
  MutexLock lock(waiting.mutex);
  if (waiting.lines.size() < kMostWaitingLines) waiting.lines.emplace_back(warning, line);
  waiting.any = true;
  waiting.arrived.NotifyAll();
}

void PrintWarning(bool warning, const std::string& line) {
  if (warning) std::fputs(Cat("sluice: ", line, "\n").c_str(), stderr);
}

void AwaitLines() {
  LogLines& waiting = WaitingLines();
  const WithoutGil unlocked;
  MutexLock lock(waiting.mutex);
  while (waiting.lines.empty()) waiting.arrived.Wait(waiting.mutex);
}

nb::list TakeLines() {
  LogLines& waiting = WaitingLines();
  std::vector<std::pair<bool, std::string>> lines;
  if (waiting.any.exchange(false) && !Forked()) {
    MutexLock lock(waiting.mutex);
    lines.swap(waiting.lines);
  }
  nb::list taken;
  for (const auto& [warning, line] : lines)
    taken.append(nb::make_tuple(warning, nb::bytes(line.data(), line.size())));
  return taken;
}

}  // namespace

void BindLog(nb::module_& module) {
  SetLogSink(KeepLine);
  module.def("await_log_lines", &AwaitLines);
  module.def("take_log_lines", &TakeLines);
  module.def("log_to_stderr", [] { SetLogSink(PrintWarning); });
}

}  // namespace sluice::python
