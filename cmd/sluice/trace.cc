#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <iostream>
#include <thread>

#include "client/status.h"
#include "client/trace_merger.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/flags/stop_signals.h"
#include "cmd/sluice/subcommand.h"
#include "serde/files/file_io.h"

namespace sluice {
namespace {

constexpr auto kFetchEvery = std::chrono::milliseconds(100);
// If this command dies, the job stops recording after this long.
constexpr uint64_t kTraceLeaseMs = 5000;
// About 120 MB of JSON, which Perfetto still opens with ease.
constexpr size_t kMostSpans = 1'000'000;

// Fetches spans from each server, on a thread for each.
class Recording {
 public:
  Recording(std::vector<ServerContact> contacts, std::vector<std::string> addresses)
      : contacts_(std::move(contacts)),
        refusals_(contacts_.size()),
        running_(contacts_.size()),
        merger_(std::move(addresses)) {}

  // Returns after `length`, at a signal, when the trace is full, or when no server is left.
  void Run(absl::Duration length, const StopSignals& stop) {
    std::vector<std::thread> threads;
    threads.reserve(contacts_.size());
    for (int server = 0; server < contacts_.size(); ++server) {
      threads.emplace_back([this, server, length] {
        Follow(server, length);
        --running_;
      });
    }
    while (running_ > 0 && !stop.Wait(absl::Milliseconds(20))) {
    }
    stopping_ = true;
    for (std::thread& thread : threads) thread.join();
  }

  // For each server, why it is not in the trace at all.
  const std::vector<absl::Status>& refusals() const { return refusals_; }
  TraceMerger& merger() { return merger_; }

 private:
  void Follow(int server, absl::Duration length) {
    absl::Status status = refusals_[server] = Fetch(server, kTraceLeaseMs);
    if (!status.ok()) return;
    const Deadline end = After(length);
    for (bool last = false; status.ok() && !last;) {
      last = stopping_ || Clock::now() >= end;
      std::this_thread::sleep_for(kFetchEvery);
      status = Fetch(server, last ? 0 : kTraceLeaseMs);
    }
    if (status.ok()) return;
    std::cerr << Cat("the trace of ", contacts_[server].address(),
                     " ends early: ", status.message(), "\n");
  }

  absl::Status Fetch(int server, uint64_t lease_ms) {
    v1::Request request;
    request.mutable_trace()->set_lease_ms(lease_ms);
    const absl::Time asked = TraceTime();
    ASSIGN_OR_RETURN(v1::Response response, contacts_[server].Ask(request));
    const absl::Time answered = TraceTime();
    MutexLock lock(merging_);
    merger_.Add(server, std::move(response), asked, answered);
    if (merger_.spans() >= kMostSpans && !stopping_.exchange(true)) {
      std::cerr << Cat("the trace ends early: it is full at ", kMostSpans, " spans\n");
    }
    return absl::OkStatus();
  }

  std::vector<ServerContact> contacts_;
  std::vector<absl::Status> refusals_;
  std::atomic<size_t> running_;
  std::atomic<bool> stopping_ = false;
  Mutex merging_;  // Guards the merger while the threads run.
  TraceMerger merger_;
};

// Checks the path before recording starts, so that a mistyped one does not waste a whole recording.
absl::Status CheckTracePath(const std::filesystem::path& file) {
  std::error_code ignored;
  const std::filesystem::path folder = file.has_parent_path() ? file.parent_path() : ".";
  if (!file.has_filename() || std::filesystem::is_directory(file, ignored)) {
    return InvalidArgument("\"", file.string(), "\" is not the name of a file");
  }
  if (access(file.c_str(), W_OK) == 0 || access(folder.c_str(), W_OK) == 0) return absl::OkStatus();
  return InvalidArgument("cannot write in the folder ", folder.string());
}

class TraceCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(5);
    flags.Add("FILE", &path_, "Receives the trace, as JSON that Perfetto opens").Required();
    flags.Add("--duration", &length_, "How long to record; Ctrl-C ends it sooner");
    AddClientFlags(flags, &options_);
  }

  absl::Status Run(FlagSet&) override {
    if (length_ <= absl::ZeroDuration()) return InvalidArgument("--duration must be positive");
    RETURN_IF_ERROR(RequireServers(options_));
    RETURN_IF_ERROR(CheckTracePath(path_));
    const StopSignals stop;
    ASSIGN_OR_RETURN(std::vector<ServerContact> contacts, ServerContact::ForEach(options_));
    Recording recording(std::move(contacts), options_.servers);
    recording.Run(length_, stop);
    absl::Status refusal;
    for (const absl::Status& one : recording.refusals()) refusal.Update(one);
    const uint64_t dropped = recording.merger().dropped();
    const std::vector<ProcessTrace> processes = std::move(recording.merger()).Finish();
    if (processes.empty()) return refusal;
    std::string json = ToChromeJson(processes);
    RETURN_IF_ERROR(
        files::ReplaceFile(path_, {Buffer(json.data(), json.size(), Place::Host(), nullptr)}));
    for (const ProcessTrace& one : processes) {
      std::cerr << one.process << ": " << one.spans.size() << " spans\n";
    }
    if (dropped > 0) std::cerr << dropped << " more spans came too fast to keep\n";
    return Annotate(refusal, "the trace lacks a server");
  }

 private:
  ClientOptions options_;
  std::string path_;
  absl::Duration length_ = absl::Seconds(5);
};

const Subcommand<TraceCommand> kTrace("trace", "Record servers and trainers, for Perfetto");

}  // namespace
}  // namespace sluice
