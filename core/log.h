#pragma once

#include <string>

namespace sluice {

// These write one line for the operator, through glog.
void LogInfo(const std::string& line);
void LogWarning(const std::string& line);

// Gets the lines in place of glog, on any thread and under any lock.
using LogSink = void (*)(bool warning, const std::string& line);
void SetLogSink(LogSink sink);

// Sends the log to standard error. That affects the whole process, so only main() may call it.
void InitLogging(const char* program);

}  // namespace sluice
