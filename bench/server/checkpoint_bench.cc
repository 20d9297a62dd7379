// Saves 2 GiB beside a plain write and sync of as many bytes, and trains during a save.
//
//   build/bin/checkpoint_bench FOLDER [dense|table]

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <random>

#include "core/file.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/thread/mutex.h"
#include "sluice/client.h"
#include "sluice/server.h"

namespace sluice {
namespace {

constexpr int kRepeats = 3;
constexpr int kTensors = 32;
constexpr int64_t kWidth = 128;
constexpr int64_t kRowsPerTensor = 64 * kMiB / sizeof(float) / kWidth;
constexpr int64_t kBatchRows = 8192;

// 2 GiB in 32 dense parameters, of which a step updates one; or in a table, of which it updates
// 8,192 random rows.
class Model {
 public:
  Model(Client& client, bool table) : client_(client), table_(table), random_(RandomId()) {
    std::vector<float> values(kRowsPerTensor * kWidth);
    std::iota(values.begin(), values.end(), 0.0F);
    values_ = *LoDTensor::FromVector(std::move(values)).Reshape({kRowsPerTensor, kWidth});
  }

  const Buffer& bytes() const { return values_.buffer(); }

  absl::Status Declare() {
    if (table_) RETURN_IF_ERROR(client_.DeclareTable("t", {.width = kWidth, .optimizer = Sgd{}}));
    for (int i = 0; i < kTensors; ++i) {
      std::vector<int64_t> ids(kRowsPerTensor);
      std::iota(ids.begin(), ids.end(), i * kRowsPerTensor);
      RETURN_IF_ERROR(table_ ? PushRows(std::move(ids)) : client_.Declare(Cat(i), values_, Sgd{}));
    }
    return absl::OkStatus();
  }

  absl::Status Step() {
    if (!table_) return client_.Push({{Cat(random_() % kTensors), values_}}).Wait();
    std::vector<int64_t> ids(kBatchRows);
    for (int64_t& id : ids) id = static_cast<int64_t>(random_() % (kTensors * kRowsPerTensor));
    return PushRows(std::move(ids));
  }

 private:
  absl::Status PushRows(std::vector<int64_t> ids) {
    const auto count = static_cast<int64_t>(ids.size());
    ASSIGN_OR_RETURN(const LoDTensor gradient,
                     LoDTensor::Wrap(DType::kFloat32, {count, kWidth},
                                     bytes().Slice(0, count * kWidth * sizeof(float))));
    ASSIGN_OR_RETURN(SelectedRows rows, SelectedRows::Create(std::move(ids), 0, gradient));
    return client_.Push({{"t", std::move(rows)}}).Wait();
  }

  Client& client_;
  const bool table_;
  std::mt19937_64 random_;
  LoDTensor values_;
};

absl::StatusOr<double> PlainWriteSeconds(const std::string& path, const Buffer& piece) {
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const auto file, File::Open(path, O_WRONLY | O_CREAT));
  for (int i = 0; i < kTensors; ++i) RETURN_IF_ERROR(file.Append({piece.data(), piece.size()}));
  RETURN_IF_ERROR(file.Sync());
  const double seconds = absl::ToDoubleSeconds(Since(start));
  unlink(path.c_str());
  return seconds;
}

template <typename Done>
absl::StatusOr<double> StepsPerSecond(Model& model, const Done& done) {
  const Clock::time_point start = Clock::now();
  int steps = 0;
  for (; !done(Since(start)); ++steps) RETURN_IF_ERROR(model.Step());
  return steps / absl::ToDoubleSeconds(Since(start));
}

void PrintMedian(const char* name, std::vector<double> values) {
  std::sort(values.begin(), values.end());
  std::cout << name << ' ' << values[values.size() / 2] << " (" << values.front() << " to "
            << values.back() << ")\n";
}

absl::Status MeasureSaves(const std::string& folder, bool table) {
  ASSIGN_OR_RETURN(const Server server,
                   Server::Start({.trainers = 1, .checkpoint_dir = folder, .checkpoint_keep = 1}));
  // With state of its own, the trainer gets only the checkpoints that it asks for.
  ASSIGN_OR_RETURN(
      Client client,
      Client::Connect({.servers = {server.address()}, .rank = 0, .local_state = true}));
  Model model(client, table);
  RETURN_IF_ERROR(model.Declare());
  std::vector<double> plain, saved, save_ratio, alone, train_ratio;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    ASSIGN_OR_RETURN(plain.emplace_back(), PlainWriteSeconds(folder + "/plain", model.bytes()));
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(client.Checkpoint().Wait());
    saved.push_back(absl::ToDoubleSeconds(Since(start)));
    save_ratio.push_back(plain.back() / saved.back());
    ASSIGN_OR_RETURN(alone.emplace_back(), StepsPerSecond(model, [](absl::Duration elapsed) {
                       return elapsed > absl::Seconds(1);
                     }));
    const Pending saving = client.Checkpoint();
    ASSIGN_OR_RETURN(const double beside, StepsPerSecond(model, [&](absl::Duration) {
                       return saving.WaitFor(absl::ZeroDuration());
                     }));
    RETURN_IF_ERROR(saving.Wait());
    train_ratio.push_back(beside / alone.back());
  }
  PrintMedian("plain_write_seconds", plain);
  PrintMedian("save_seconds", saved);
  PrintMedian("save_speed_ratio", save_ratio);
  PrintMedian("steps_per_second", alone);
  PrintMedian("training_speed_ratio", train_ratio);
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: checkpoint_bench FOLDER [dense|table]\n";
    return 2;
  }
  sluice::TuneProcessForTransfers();
  const std::string folder = sluice::Cat(argv[1], "/checkpoint_bench.", getpid());
  const absl::Status status =
      sluice::MeasureSaves(folder, argc > 2 && std::string(argv[2]) == "table");
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
