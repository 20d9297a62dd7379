#pragma once

#include <string>

namespace sluice {

// These write one line for the operator, through glog.
void LogInfo(const std::string& line);
void LogWarning(const std::string& line);

// Sends the log to standard error. That affects the whole process, so only main() may call it.
void InitLogging(const char* program);

}  // namespace sluice
