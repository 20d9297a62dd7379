#include "core/log.h"

#include <glog/logging.h>

namespace sluice {

void LogInfo(const std::string& line) { LOG(INFO) << line; }

void LogWarning(const std::string& line) { LOG(WARNING) << line; }

void InitLogging(const char* program) {
  FLAGS_logtostderr = true;
  FLAGS_log_prefix = false;
  google::InitGoogleLogging(program);
}

}  // namespace sluice
