// One trainer of a job that looks rows up and pushes their gradients, or that steps on 64 MiB of
// dense weights. Rank 0 prints the median time of a step, and a digest of what it has read last.
// bench/python/loads.py runs it:
//
//   sluice launch --trainers N -- load_bench dlrm|sparse|dense shm|tcp STEPS
//
// It uses only what release 1's public headers have, so that it can be built against those too.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <string_view>

#include "sluice/client.h"
#include "sluice/job.h"
#include "sluice/server.h"

namespace sluice {
namespace {

constexpr int kBatches = 16;

void Require(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::_Exit(1);
}

struct Load {
  int tables;
  int64_t ids;
  int64_t width;
  Optimizer optimizer;
  uint64_t (*draw)(std::mt19937_64& random);
};

Load LoadNamed(std::string_view name) {
  if (name == "sparse")
    return {1, 65536, 16, Sgd{}, [](std::mt19937_64& random) { return random() % 4000000; }};
  return {
      26, 4096, 64, Adagrad{}, [](std::mt19937_64& random) {
        return static_cast<uint64_t>(std::exp(std::uniform_real_distribution(0.0, 13.8)(random)));
      }};
}

LoDTensor RandomGradient(const Dims& dims, std::mt19937_64& random) {
  LoDTensor gradient = *LoDTensor::Zeros(DType::kFloat32, dims);
  for (float& element : gradient.span<float>()) element = static_cast<float>(random() % 251);
  return gradient;
}

class LoadTrainer {
 public:
  LoadTrainer(Client& client, std::string_view kind, int rank) : client_(client) {
    std::mt19937_64 random(rank + 1);
    if (kind == "dense") {
      dense_ = {{"w", RandomGradient({16 << 20}, random)}};
      const LoDTensor weights = *LoDTensor::Zeros(DType::kFloat32, {16 << 20});
      Require(client.Declare("w", weights, Sgd{.lr = 0.5}));
      rows_.Set("w", weights);
      return;
    }
    const Load load = LoadNamed(kind);
    const LoDTensor gradient = RandomGradient({load.ids, load.width}, random);
    for (int table = 0; table < load.tables; ++table) {
      const std::string name = "t" + std::to_string(table);
      Require(client.DeclareTable(name, {.width = load.width, .optimizer = load.optimizer}));
      rows_.Set(name, *LoDTensor::Zeros(DType::kFloat32, gradient.dims()));
      for (int batch = 0; batch < kBatches; ++batch) {
        std::vector<int64_t> list(load.ids);
        for (int64_t& id : list) id = static_cast<int64_t>(load.draw(random) * 0x9E3779B97F4A7C15);
        const LoDTensor ids = LoDTensor::FromVector(std::move(list));
        reads_[batch].rows.push_back({name, ids, name});
        gradients_[batch].push_back({name, *SelectedRows::Wrap(ids.buffer(), 0, gradient)});
      }
    }
  }

  // Returns its milliseconds.
  double Step(int number) {
    const auto start = std::chrono::steady_clock::now();
    if (dense_.empty()) {
      Require(client_.Pull(reads_[number % kBatches], rows_, {.in_place = true}).Wait());
      Require(client_.Push(gradients_[number % kBatches]).Wait());
    } else {
      Require(client_.PushPull(dense_, rows_, {.in_place = true}).Wait());
    }
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
  }

  // Of what the last step has read.
  size_t Digest() const {
    size_t digest = 0;
    for (const std::string& name : rows_.Names()) {
      const auto bytes = rows_.Get<LoDTensor>(name)->span<const char>();
      digest = 31 * digest + std::hash<std::string_view>()({bytes.data(), bytes.size()});
    }
    return digest;
  }

 private:
  Client& client_;
  const Scope rows_;
  std::vector<NamedVariable> dense_;
  std::vector<Reads> reads_{kBatches};
  std::vector<std::vector<NamedVariable>> gradients_{kBatches};
};

void Run(std::string_view load, bool shared_memory, int steps) {
  TuneProcessForTransfers();
  const absl::StatusOr<Job> job = FindJob();
  Require(job.status());
  auto client =
      Client::Connect({.servers = job->servers, .rank = job->rank, .shared_memory = shared_memory});
  Require(client.status());
  LoadTrainer trainer(*client, load, job->rank);
  for (int number = 0; number < (load == "dense" ? 4 : kBatches); ++number) trainer.Step(number);
  std::vector<double> times(steps);
  for (int number = 0; number < steps; ++number) times[number] = trainer.Step(number);
  Require(client->Finish());
  std::ranges::sort(times);
  if (job->rank == 0) std::printf("step_ms %.3f digest %zx\n", times[steps / 2], trainer.Digest());
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  const int steps = argc == 4 ? std::atoi(argv[3]) : 0;
  if (steps < 1)
    sluice::Require(absl::InvalidArgumentError("usage: dlrm|sparse|dense shm|tcp STEPS"));
  sluice::Run(argv[1], std::string_view(argv[2]) == "shm", steps);
}
