#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/thread/thread_pool.h"
#include "core/trace.h"
#include "server/fluid/engine_adapter.h"

namespace sluice::fluid {

// The files that clients may ask for, in the folders that the operator allows. They are written on
// a thread of their own, which starts on first use. Thread-safe.
class Disk {
 public:
  Disk(const ServerOptions& options, TraceRecorder& recorder)
      : options_(options), recorder_(recorder) {}
  // Writes an open trace, and finishes the files that were asked for.
  ~Disk() { StopTrace(); }

  // Where a client's `path` leads: inside the checkpoint folder, or nowhere.
  absl::StatusOr<std::string> Confine(const std::string& path) const;
  // Writes a Paddle file to a path that Confine gave.
  void Save(std::string path, NamedVariable variable, StatusCallback done);

  // Repeats change nothing. Without a trace folder, or during `sluice trace`, neither does
  // anything.
  void StartTrace();
  void StopTrace();

 private:
  void Submit(std::function<void()> task);

  const ServerOptions& options_;
  TraceRecorder& recorder_;
  std::atomic<bool> tracing_ = false;
  std::atomic<bool> warned_ = false;

  Mutex mutex_;
  std::unique_ptr<ThreadPool> writer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::fluid
