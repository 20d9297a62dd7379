// Optimizer kernels and tables on one thread, with no network.

#include <benchmark/benchmark.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <vector>

#include "core/hash.h"
#include "params/dense.h"
#include "params/table.h"

namespace sluice {
namespace {

constexpr int64_t kWidth = 16;

template <typename Work>
double Seconds(const Work& work) {
  const auto start = Clock::now();
  work();
  return absl::ToDoubleSeconds(Since(start));
}

double Quantile(std::vector<double> values, double q) {
  std::sort(values.begin(), values.end());
  return values[static_cast<size_t>(q * static_cast<double>(values.size() - 1))];
}

double ResidentBytes() {
  double size = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE));
}

LoDTensor Constant(Dims dims, float value) {
  LoDTensor tensor = LoDTensor::Allocate(DType::kFloat32, std::move(dims)).value();
  std::fill_n(tensor.span<float>().data(), tensor.numel(), value);
  return tensor;
}

// Adam reads four arrays and writes three; memcpy reads one and writes one.
void AdamAgainstMemcpy(benchmark::State& state) {
  constexpr int64_t kCount = 16 << 20;
  ThreadPool pool(0);
  auto parameter =
      DenseBlock::Create(Constant({kCount}, 1), 0, kCount, Adam{}, MemoryBudget()).value();
  const std::vector<Gradient> gradients = {{Constant({kCount}, 0.5)}};
  const Buffer from = Constant({kCount}, 1).buffer();
  const Buffer to = Constant({kCount}, 2).buffer();
  std::vector<double> steps, copies;
  while (state.KeepRunning()) {
    steps.push_back(Seconds([&] { parameter->Apply(gradients, pool).IgnoreError(); }));
    copies.push_back(Seconds([&] { std::memcpy(to.data(), from.data(), to.size()); }));
    state.SetIterationTime(steps.back());
  }
  if (parameter->steps() != steps.size()) state.SkipWithError("a step failed");
  state.counters["vs_memcpy"] = (7 / Quantile(steps, 0.5)) / (2 / Quantile(copies, 0.5));
}
BENCHMARK(AdamAgainstMemcpy)->UseManualTime()->Iterations(20)->Unit(benchmark::kMillisecond);

// Grows a table to 20 million rows by lookups of new ids. With SGD a row has no state, which makes
// the overhead largest.
void GrowTable(benchmark::State& state) {
  constexpr int64_t kRows = 20'000'000;
  ThreadPool pool(0);
  std::vector<int64_t> ids(state.range(0));
  std::vector<double> calls;
  while (state.KeepRunning()) {
    const double before = ResidentBytes();
    auto table = Table::Create({.width = kWidth}, 1, MemoryBudget()).value();
    for (int64_t next = 0; next < kRows;) {
      for (int64_t& id : ids) id = static_cast<int64_t>(Mix(next++));
      calls.push_back(Seconds([&] { table->Lookup(ids, true, pool).value(); }));
    }
    const auto payload = static_cast<double>(table->rows() * (8 + kWidth * 4));
    state.counters["resident_vs_payload"] = (ResidentBytes() - before) / payload;
    state.counters["counted_vs_payload"] = static_cast<double>(table->bytes()) / payload;
    state.counters["snapshot_ms"] = 1e3 * Seconds([&] { table->Snapshot(); });
  }
  const double median = Quantile(calls, 0.5);
  state.counters["median_us"] = 1e6 * median;
  state.counters["p99_vs_median"] = Quantile(calls, 0.99) / median;
  state.counters["max_vs_median"] = Quantile(calls, 1) / median;
}
BENCHMARK(GrowTable)->Arg(4096)->Arg(65536)->Iterations(1)->Unit(benchmark::kSecond);

// A batch of distinct ids among 4 million: a lookup, then a checked SGD step.
void LookupThenStep(benchmark::State& state) {
  constexpr int64_t kRows = 4 << 20;
  const int64_t batch = state.range(0);
  ThreadPool pool(0);
  auto table = Table::Create({.width = kWidth}, 1, MemoryBudget()).value();
  std::vector<int64_t> all(kRows);
  std::iota(all.begin(), all.end(), 0);
  table->Lookup(all, true, pool).value();
  std::shuffle(all.begin(), all.end(), std::mt19937_64(state.max_iterations));
  const LoDTensor values = Constant({batch, kWidth}, 1);
  std::vector<double> lookups, steps;
  while (state.KeepRunning()) {
    const auto begin = all.begin() + std::ssize(steps) * batch % kRows;
    const SelectedRows rows = SelectedRows::Create({begin, begin + batch}, 0, values).value();
    lookups.push_back(Seconds([&] { table->Lookup(rows.rows(), true, pool).value(); }));
    steps.push_back(Seconds([&] {
      if (table->Check(rows).ok()) table->Apply(std::array{Gradient{rows}}, pool).IgnoreError();
    }));
    state.SetIterationTime(lookups.back() + steps.back());
  }
  if (table->steps() != steps.size()) state.SkipWithError("a step failed");
  state.counters["lookup_ms"] = 1e3 * Quantile(lookups, 0.5);
  state.counters["step_ms"] = 1e3 * Quantile(steps, 0.5);
}
BENCHMARK(LookupThenStep)
    ->Arg(65536)
    ->UseManualTime()
    ->Iterations(128)
    ->Unit(benchmark::kMillisecond);
BENCHMARK(LookupThenStep)
    ->Arg(128)
    ->UseManualTime()
    ->Iterations(65536)
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace sluice
