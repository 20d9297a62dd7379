// Prints how the executor's cost grows with a program, and how well it hides transfers.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "core/status.h"
#include "core/thread/timer.h"
#include "executor/ops/device.h"
#include "executor/replica.h"
#include "sluice/executor.h"

namespace sluice {
namespace {

void Require(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::exit(1);
}

template <typename T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

template <typename Work>
double Milliseconds(const Work& work) {
  const Clock::time_point start = Clock::now();
  work();
  return absl::ToDoubleMilliseconds(Since(start));
}

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Each op reads two of the 16 variables before it, and writes a new one.
Program Mesh(int ops) {
  std::mt19937 random(1);
  const auto write = [](OpContext& context) {
    return context.Allocate(0, DType::kFloat32, {1}).status();
  };
  Program program;
  for (int i = 0; i < ops; ++i) {
    Op& op = program.emplace_back(Op{"op", {}, {Cat("v", i)}, write});
    for (int k = 0; k < 2 && i >= 16; ++k) op.inputs.push_back(Cat("v", i - 1 - random() % 16));
  }
  return program;
}

// The two sizes take turns, so that the machine's moods touch both.
void Scaling(int ops, int threads) {
  const std::array<Program, 2> programs = {Mesh(ops), Mesh(10 * ops)};
  std::array<std::vector<double>, 2> builds;
  std::array<std::vector<double>, 2> runs;
  for (int round = 0; round < 41; ++round) {
    for (size_t size = 0; size < 2; ++size) {
      ExecutorOptions options{
          .places = {Place::Host()}, .program = programs[size], .threads = threads};
      std::optional<ParallelExecutor> executor;
      builds[size].push_back(
          Milliseconds([&] { executor = Require(ParallelExecutor::Create(std::move(options))); }));
      Require(executor->Run());
      runs[size].push_back(Milliseconds([&] { Require(executor->Run()); }));
    }
  }
  for (const auto& [what, times] : {std::pair("build", builds), std::pair("run", runs)}) {
    std::printf("%-5s %d threads: %5d ops %7.3f ms, %6d ops %7.3f ms, %.1fx\n", what, threads, ops,
                Median(times[0]), 10 * ops, Median(times[1]), Median(times[1]) / Median(times[0]));
  }
}

using Body = std::function<absl::Status(OpContext&)>;

// Eight layers, each of which computes and then sends. With `serial`, a layer also waits for the
// transfer before it.
double TimeLayers(Place place, const Body& compute, const Body& transfer, bool serial) {
  Program program;
  for (int layer = 0; layer < 8; ++layer) {
    const std::string result = Cat("@layer", layer);
    program.push_back({"compute", {}, {"@computing", result}, compute});
    if (serial) program.back().inputs = {"@sending"};
    program.push_back({"transfer", {result}, {"@sending"}, transfer, 0, /*joint=*/true});
  }
  ParallelExecutor executor =
      Require(ParallelExecutor::Create({.places = {place}, .program = std::move(program)}));
  std::vector<double> times(9);
  for (double& time : times) time = Milliseconds([&] { Require(executor.Run()); });
  return Median(times);
}

void Overlap(const char* name, Place place, const Body& compute, const Body& transfer) {
  const Body nothing = [](OpContext&) { return absl::OkStatus(); };
  const double serial = TimeLayers(place, compute, transfer, true);
  const double overlapped = TimeLayers(place, compute, transfer, false);
  std::printf("%s: compute %.1f ms, transfer %.1f ms, serial %.1f ms, overlapped %.1f ms, %.2fx\n",
              name, TimeLayers(place, compute, nothing, true),
              TimeLayers(place, nothing, transfer, true), serial, overlapped, overlapped / serial);
}

// The link is a timer: like a network card, it takes time but no processor.
void OverlapOnCpu() {
  constexpr absl::Duration kEach = absl::Milliseconds(5);
  Timer link;
  const Body spin = [&](OpContext&) {
    for (const Deadline end = After(kEach); Clock::now() < end;) continue;
    return absl::OkStatus();
  };
  const Body send = [&](OpContext& context) {
    link.Schedule(After(kEach), [done = context.Defer(nullptr)] { done(absl::OkStatus()); });
    return absl::OkStatus();
  };
  Overlap("CPU, simulated link", Place::Host(), spin, send);
}

// Real kernels beside real copies to pinned memory, sized to take equally long.
void OverlapOnGpu() {
  const Place gpu = Place::Cuda();
  const LoDTensor values = Require(LoDTensor::Zeros(DType::kFloat32, {4096, 4096}, gpu));
  const LoDTensor bias = Require(LoDTensor::Zeros(DType::kFloat32, {4096}, gpu));
  const Buffer from = Require(Buffer::Allocate(128 * kMiB, gpu));
  const Buffer to = Require(Buffer::Allocate(from.size(), Place::Pinned()));
  int kernels = 20;
  const Body compute = [&](OpContext& context) {
    const ops::Matrix matrix(values);
    const ops::AddBias kernel{matrix.data, matrix.columns, ops::Matrix(bias).data, 0};
    for (int i = 0; i < kernels; ++i) RETURN_IF_ERROR(ops::Launch(context, matrix.grid(), kernel));
    return absl::OkStatus();
  };
  const Body copy = [&](OpContext& context) {
    return executor::QueueCopy(to, from, context.stream());
  };
  kernels = std::lround(kernels * TimeLayers(gpu, copy, copy, true) /
                        TimeLayers(gpu, compute, compute, true));
  Overlap("GPU, copies to the host", gpu, compute, copy);
}

}  // namespace
}  // namespace sluice

int main() {
  for (const int threads : {1, 2}) sluice::Scaling(1000, threads);
  sluice::OverlapOnCpu();
  if (sluice::GpuCount() > 0) sluice::OverlapOnGpu();
}
