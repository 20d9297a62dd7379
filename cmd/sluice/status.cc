#include "client/status.h"

#include <unistd.h>

#include <iostream>
#include <thread>

#include "cmd/flags/shared_flags.h"
#include "cmd/flags/stop_signals.h"
#include "cmd/sluice/status_report.h"
#include "cmd/sluice/subcommand.h"

namespace sluice {
namespace {

// Asks all servers at the same time, so that those that are down cost one timeout together.
std::vector<ServerReport> QueryServers(std::vector<ServerContact>& contacts) {
  v1::Request request;
  request.mutable_get_status();
  std::vector<ServerReport> reports(contacts.size());
  std::vector<std::thread> threads;
  threads.reserve(contacts.size());
  for (size_t i = 0; i < contacts.size(); ++i) {
    threads.emplace_back([&, i] {
      const absl::StatusOr<v1::Response> response = contacts[i].Ask(request);
      reports[i] = {
          contacts[i].address(),
          response.ok() ? absl::StatusOr<v1::ServerStatus>(response->status()) : response.status()};
    });
  }
  for (std::thread& thread : threads) thread.join();
  return reports;
}

class StatusCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(2);
    flags.Add("--json", &json_, "Print a JSON list, one entry for each server");
    flags.Add("--watch", &watch_, "Look again and again, with rates, until Ctrl-C");
    flags.Add("--interval", &interval_, "The time between two looks of --watch");
    AddClientFlags(flags, &options_);
  }

  absl::Status Run(FlagSet& flags) override {
    if (flags.Given("--interval") && !watch_) return InvalidArgument("--interval needs --watch");
    if (interval_ < absl::Milliseconds(10)) return InvalidArgument("--interval is below 10ms");
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(std::vector<ServerContact> contacts, ServerContact::ForEach(options_));
    return watch_ ? Watch(contacts) : LookOnce(contacts);
  }

 private:
  absl::Status LookOnce(std::vector<ServerContact>& contacts) const {
    const std::vector<ServerReport> reports = QueryServers(contacts);
    std::cout << (json_ ? StatusJson(reports, false) : StatusText(reports, {}));
    absl::Status first_failure;
    for (const ServerReport& report : reports) first_failure.Update(report.status.status());
    return first_failure;
  }

  absl::Status Watch(std::vector<ServerContact>& contacts) const {
    const StopSignals stop;
    const bool redraws = isatty(STDOUT_FILENO) != 0;
    std::vector<ServerReport> earlier;
    do {
      std::vector<ServerReport> reports = QueryServers(contacts);
      if (!json_) std::cout << (redraws ? "\033[H\033[2J" : earlier.empty() ? "" : "\n");
      std::cout << (json_ ? StatusJson(reports, true) : StatusText(reports, earlier)) << std::flush;
      earlier = std::move(reports);
    } while (std::cout && !stop.Wait(interval_));
    return absl::OkStatus();
  }

  ClientOptions options_;
  bool json_ = false;
  bool watch_ = false;
  absl::Duration interval_ = absl::Seconds(1);
};

const Subcommand<StatusCommand> kStatus("status", "Show the servers, and who holds up the step");

}  // namespace
}  // namespace sluice
