#include "core/log.h"

#include <glog/logging.h>

#include <atomic>

namespace sluice {
namespace {

std::atomic<LogSink> log_sink = nullptr;

}  // namespace

void LogInfo(const std::string& line) {
  if (const LogSink sink = log_sink) return sink(/*warning=*/false, line);
  LOG(INFO) << line;
}

void LogWarning(const std::string& line) {
  if (const LogSink sink = log_sink) return sink(/*warning=*/true, line);
  LOG(WARNING) << line;
}

void SetLogSink(LogSink sink) { log_sink = sink; }

void InitLogging(const char* program) {
  FLAGS_logtostderr = true;
  FLAGS_log_prefix = false;
  google::InitGoogleLogging(program);
}

}  // namespace sluice
