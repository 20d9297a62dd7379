#pragma once

#include <string>

namespace sluice {

// Lines for the operator, through glog.
void LogInfo(const std::string& line);
void LogWarning(const std::string& line);

// Sends the log to standard error. For main() alone.
void InitLogging(const char* program);

}  // namespace sluice
