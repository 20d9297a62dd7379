#include "bench/suite/race.h"

#include <algorithm>

#include "core/status.h"
#include "core/thread/mutex.h"

namespace sluice::bench {

absl::StatusOr<double> SecondsOf(const Work& work) {
  const Clock::time_point start = Clock::now();
  RETURN_IF_ERROR(work());
  return absl::ToDoubleSeconds(Since(start));
}

absl::StatusOr<Result> Race(int rounds, const std::vector<Contender>& contenders,
                            std::vector<double>* own_times) {
  std::map<std::string, std::vector<double>> times;
  Result result;
  for (int round = 0; round < rounds; ++round) {
    for (const Contender& contender : contenders) {
      if (round == 0 || contender.repeats > 1) RETURN_IF_ERROR(contender.work());
      const uint64_t faults = contender.server != nullptr ? contender.server->PageFaults() : 0;
      for (int i = 0; i < contender.repeats; ++i) {
        ASSIGN_OR_RETURN(times[contender.name].emplace_back(), SecondsOf(contender.work));
      }
      if (contender.server == nullptr) continue;
      result.notes["page_faults"] =
          static_cast<double>(contender.server->PageFaults() - faults) / contender.repeats;
    }
  }
  for (auto& [name, seconds] : times) {
    std::sort(seconds.begin(), seconds.end());
    (name.empty() ? result.seconds : result.baselines[name]) = seconds[seconds.size() / 2];
  }
  if (own_times != nullptr) *own_times = times[""];
  return result;
}

}  // namespace sluice::bench
