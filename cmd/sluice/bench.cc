#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/suite/suite.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"
#include "sluice/server.h"

namespace sluice {
namespace {

void PrintBenchResult(const std::string& name, const bench::Result& result) {
  std::printf("%-20s %9.3f ms", name.c_str(), result.seconds * 1e3);
  if (result.bytes > 0) std::printf(" %6.2f GB/s", result.bytes / result.seconds / 1e9);
  for (const auto& [baseline, seconds] : result.baselines) {
    std::printf("  %.2fx %s (%.3f ms)", seconds / result.seconds, baseline.c_str(), seconds * 1e3);
  }
  for (const auto& [note, value] : result.notes) std::printf("  %s %.3g", note.c_str(), value);
  std::printf("\n");
  std::fflush(stdout);
}

class BenchCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("--quick", &quick_, "Fewer repetitions");
    flags.Add("--only", &only_, "The cases to run; by default all that this machine can");
    flags.Add("--json", &json_, "Print the medians, in seconds, as JSON");
    flags.Add("--connections", &client_.connections, "For bulk data; 0 chooses by the cores");
    flags.Bytes("--chunk-bytes", &client_.chunk_bytes, "The pieces of a large payload; 0 chooses");
    flags.Add("--peer-host", &host_, "The IPv4 address that the server processes listen on");
    flags.Add("--peer-prefix", &prefix_, "Words before their command, such as ip,netns,exec,NAME");
    flags
        .Choice("--serve", &role_, {{"sluice", "sluice"}, {"baselines", "baselines"}},
                "Be one of those processes")
        .Hidden();
  }

  absl::Status Run(FlagSet&) override {
    TuneProcessForTransfers();
    if (!role_.empty()) return bench::Peer::Serve(role_, host_);
    ASSIGN_OR_RETURN(const std::vector<bench::Case> cases, Chosen());
    std::vector<std::string> command = prefix_;
    command.insert(command.end(), {std::filesystem::read_symlink("/proc/self/exe").string(),
                                   "bench", "--peer-host", host_, "--serve"});
    ASSIGN_OR_RETURN(const auto peer, bench::Peer::Start(command, host_));
    nlohmann::ordered_json all;
    for (const bench::Case& one : cases) {
      const absl::StatusOr<bench::Result> result = one.run({*peer, quick_, client_});
      RETURN_IF_ERROR(Annotate(result.status(), one.name));
      all[one.name] = {{"seconds", result->seconds}, {"baselines", result->baselines}};
      for (const auto& [note, value] : result->notes) all[one.name][note] = value;
      if (!json_) PrintBenchResult(one.name, *result);
    }
    if (json_) std::cout << all.dump(2) << '\n';
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::vector<bench::Case>> Chosen() const {
    std::vector<bench::Case> cases = bench::Cases();
    std::string names;
    for (const bench::Case& one : cases) names += ' ' + one.name;
    for (const std::string& name : only_) {
      if (std::none_of(cases.begin(), cases.end(), [&](const auto& c) { return c.name == name; })) {
        return InvalidArgument("there is no case ", Quote(name), "; choose from", names);
      }
    }
    std::erase_if(cases, [&](const bench::Case& one) {
      if (only_.empty()) return one.needs_gpu && GpuCount() == 0;
      return std::count(only_.begin(), only_.end(), one.name) == 0;
    });
    return cases;
  }

  bool quick_ = false;
  bool json_ = false;
  std::string role_;
  std::vector<std::string> only_;
  std::vector<std::string> prefix_;
  std::string host_ = "127.0.0.1";
  ClientOptions client_;
};

const Subcommand<BenchCommand> kBench("bench", "Measure speed against raw TCP and plain protobuf");

}  // namespace
}  // namespace sluice
