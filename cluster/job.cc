#include "sluice/job.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/endpoint.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

// A value and the flag or variable that it came from. Empty means unset.
struct JobSetting {
  explicit operator bool() const { return !value.empty(); }
  std::string ToString() const { return Cat(name, "=", value); }

  std::string name;
  std::string value;
};

struct SchedulerVariables {
  const char* rank;
  const char* world;
  const char* local_rank;
  const char* id;
  // Tells apart the jobs that run under one `id`.
  const char* step;
};

// A scheduler often starts a launcher, whose processes inherit the scheduler's variables. So these
// count only when no launcher set a rank. Slurm's step variables are set by srun alone: a plain
// batch script is one process, however many tasks it has reserved.
constexpr std::array<SchedulerVariables, 3> kSchedulers = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_NAMESPACE",
     ""},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_STEP_ID"},
    {"JOB_COMPLETION_INDEX", "", "", "", ""},
}};

absl::StatusOr<int> ParseCount(const JobSetting& setting, int least, int unset) {
  if (!setting) return unset;
  int value = -1;
  const char* end = setting.value.data() + setting.value.size();
  if (std::from_chars(setting.value.data(), end, value).ptr != end || value < least) {
    return InvalidArgument(setting.name, " is ", Quote(setting.value),
                           ", but must be a whole number of at least ", least);
  }
  return value;
}

absl::StatusOr<std::vector<std::string>> ParseEndpoints(const JobSetting& setting) {
  const std::vector<std::string> parts =
      absl::StrSplit(setting.value, absl::ByAnyChar(", "), absl::SkipEmpty());
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    RETURN_IF_ERROR(Annotate(ParseHostPort(*part).status(), setting.name));
    if (std::find(parts.begin(), part, *part) != part) {
      return InvalidArgument(setting.name, " lists ", *part, " twice");
    }
  }
  return parts;
}

absl::StatusOr<std::string> ParseOneEndpoint(const JobSetting& setting) {
  if (setting) RETURN_IF_ERROR(Annotate(ParseHostPort(setting.value).status(), setting.name));
  return setting.value;
}

// PyTorch's own store listens on MASTER_PORT, and people give the ports next to it to their other
// jobs. So the coordinator takes one of the ports above those that Linux hands out by itself. It is
// never MASTER_PORT, and differs for jobs whose MASTER_PORTs are less than kCount apart.
int CoordinatorPortFor(int master_port) {
  constexpr int kFirst = 61000;
  constexpr int kCount = 4500;
  return kFirst + master_port % kCount;
}

class JobFinder {
 public:
  explicit JobFinder(const JobOptions& options) : options_(options) {}

  absl::StatusOr<Job> Find() {
    RETURN_IF_ERROR(ReadLaunchers());
    if (!rank_) ReadSchedulers();
    RETURN_IF_ERROR(ParseSettings());
    RETURN_IF_ERROR(PlaceAmongEndpoints());
    RETURN_IF_ERROR(CheckRanks());
    RETURN_IF_ERROR(CountRestarts());
    RETURN_IF_ERROR(FindCoordinator());
    return job_;
  }

 private:
  JobSetting Variable(const char* name) const {
    if (options_.environment) {
      const auto found = options_.environment->find(name);
      return {name, found == options_.environment->end() ? "" : found->second};
    }
    const char* value = std::getenv(name);
    return {name, value == nullptr ? "" : value};
  }

  // Returns the flag if it is set, and otherwise the value of `variables`. Those of them that are
  // set must agree.
  absl::StatusOr<JobSetting> Choose(JobSetting flag,
                                    std::initializer_list<const char*> variables) const {
    if (flag) return flag;
    JobSetting chosen;
    for (const char* name : variables) {
      const JobSetting other = Variable(name);
      if (!chosen) {
        chosen = other;
      } else if (other && other.value != chosen.value) {
        return InvalidArgument(chosen.ToString(), " conflicts with ", other.ToString(),
                               "; unset one of them");
      }
    }
    return chosen;
  }

  absl::Status ReadLaunchers() {
    const auto text = [](std::optional<int> value) { return value ? Cat(*value) : ""; };
    ASSIGN_OR_RETURN(rank_, Choose({"--rank", text(options_.rank)},
                                   {"SLUICE_RANK", "PADDLE_TRAINER_ID", "RANK"}));
    ASSIGN_OR_RETURN(world_, Choose({"--world", text(options_.world)},
                                    {"SLUICE_WORLD", "PADDLE_TRAINERS_NUM", "WORLD_SIZE"}));
    ASSIGN_OR_RETURN(local_rank_, Choose({"--local-rank", text(options_.local_rank)},
                                         {"SLUICE_LOCAL_RANK", "LOCAL_RANK"}));
    // Paddle's launcher names the GPU, not the local rank.
    const JobSetting gpu = Variable("FLAGS_selected_gpus");
    if (!local_rank_ && gpu.value.find(',') == std::string::npos) local_rank_ = gpu;
    ASSIGN_OR_RETURN(servers_, Choose({"--servers", absl::StrJoin(options_.servers, ",")},
                                      {"SLUICE_SERVERS", "PADDLE_PSERVERS_IP_PORT_LIST"}));
    ASSIGN_OR_RETURN(endpoints_, Choose({"--endpoints", absl::StrJoin(options_.endpoints, ",")},
                                        {"SLUICE_ENDPOINTS", "PADDLE_TRAINER_ENDPOINTS"}));
    ASSIGN_OR_RETURN(endpoint_, Choose({"--endpoint", options_.endpoint},
                                       {"SLUICE_ENDPOINT", "PADDLE_CURRENT_ENDPOINT"}));
    job_.id = options_.id;
    for (const char* name : {"SLUICE_JOB_ID", "TORCHELASTIC_RUN_ID"}) {
      if (job_.id.empty()) job_.id = Variable(name).value;
    }
    return absl::OkStatus();
  }

  void ReadSchedulers() {
    for (const SchedulerVariables& scheduler : kSchedulers) {
      rank_ = Variable(scheduler.rank);
      if (!rank_) continue;
      if (!world_) world_ = Variable(scheduler.world);
      if (!local_rank_) local_rank_ = Variable(scheduler.local_rank);
      if (!job_.id.empty()) return;
      job_.id = Variable(scheduler.id).value;
      const JobSetting step = Variable(scheduler.step);
      if (step && !job_.id.empty()) job_.id += "." + step.value;
      return;
    }
  }

  absl::Status ParseSettings() {
    ASSIGN_OR_RETURN(job_.servers, ParseEndpoints(servers_));
    ASSIGN_OR_RETURN(job_.endpoints, ParseEndpoints(endpoints_));
    ASSIGN_OR_RETURN(job_.endpoint, ParseOneEndpoint(endpoint_));
    ASSIGN_OR_RETURN(job_.rank, ParseCount(rank_, 0, 0));
    ASSIGN_OR_RETURN(job_.world, ParseCount(world_, 1, 1));
    ASSIGN_OR_RETURN(job_.local_rank, ParseCount(local_rank_, 0, 0));
    return absl::OkStatus();
  }

  // The list of endpoints implies the world size, and a place in it implies the rank.
  absl::Status PlaceAmongEndpoints() {
    const std::vector<std::string>& all = job_.endpoints;
    if (all.empty()) return absl::OkStatus();
    if (!world_) {
      world_ = endpoints_;
      job_.world = static_cast<int>(all.size());
    } else if (job_.world != all.size()) {
      return InvalidArgument(world_.ToString(), " conflicts with ", endpoints_.name,
                             ", which lists ", all.size(), " trainers");
    }
    if (!endpoint_) {
      if (job_.rank < job_.world) job_.endpoint = all[job_.rank];
      return absl::OkStatus();
    }
    const auto place = std::find(all.begin(), all.end(), job_.endpoint) - all.begin();
    if (place == all.size()) {
      return InvalidArgument(endpoint_.ToString(), " is not among ", endpoints_.ToString());
    }
    if (rank_ && job_.rank != place) {
      return InvalidArgument(rank_.ToString(), " conflicts with ", endpoint_.ToString(),
                             ", which is rank ", place, " in ", endpoints_.name);
    }
    if (!rank_) rank_ = endpoint_;
    job_.rank = static_cast<int>(place);
    return absl::OkStatus();
  }

  absl::Status CheckRanks() const {
    if (job_.rank > 0 && !world_) {
      return InvalidArgument(rank_.ToString(),
                             ", but the number of trainers is unknown; pass --world or set "
                             "SLUICE_WORLD");
    }
    if (job_.world > 1 && !rank_) {
      return InvalidArgument(
          world_.ToString(),
          ", but this trainer's rank is unknown; pass --rank or set SLUICE_RANK");
    }
    if (job_.rank >= job_.world) {
      return InvalidArgument(rank_.ToString(), " conflicts with ", world_.ToString(),
                             ": ranks go from 0 to ", job_.world - 1);
    }
    return absl::OkStatus();
  }

  bool AllRanksAreOnThisHost() const {
    return Variable("LOCAL_WORLD_SIZE").value == Cat(job_.world);
  }

  absl::Status CountRestarts() {
    JobSetting restart = Variable("SLUICE_RESTART");
    if (!restart) {
      // Each of torchrun's agents counts only the failures of its own workers.
      restart = Variable("TORCHELASTIC_RESTART_COUNT");
      job_.restart_is_per_host = restart && !AllRanksAreOnThisHost();
    }
    ASSIGN_OR_RETURN(job_.restart, ParseCount(restart, 0, 0));
    return absl::OkStatus();
  }

  absl::Status FindCoordinator() {
    ASSIGN_OR_RETURN(const JobSetting given,
                     Choose({"--coordinator", options_.coordinator}, {"SLUICE_COORDINATOR"}));
    ASSIGN_OR_RETURN(job_.coordinator, ParseOneEndpoint(given));
    if (given) return absl::OkStatus();
    const JobSetting host = Variable("MASTER_ADDR");
    const JobSetting port = Variable("MASTER_PORT");
    if (!job_.endpoints.empty()) {
      job_.coordinator = job_.endpoints.front();
    } else if (host && port) {
      ASSIGN_OR_RETURN(const int master_port, ParseCount(port, 1, 0));
      // torchrun names the host even when all ranks are on it, and loopback needs no token.
      job_.coordinator = HostPort{AllRanksAreOnThisHost() ? "127.0.0.1" : host.value,
                                  CoordinatorPortFor(master_port)}
                             .ToString();
    }
    return absl::OkStatus();
  }

  const JobOptions& options_;
  JobSetting rank_, world_, local_rank_, servers_, endpoints_, endpoint_;
  Job job_;
};

}  // namespace

absl::StatusOr<Job> FindJob(const JobOptions& options) { return JobFinder(options).Find(); }

}  // namespace sluice
