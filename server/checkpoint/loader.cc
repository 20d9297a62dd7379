#include "server/checkpoint/loader.h"

#include <algorithm>
#include <map>

#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Far beyond any job, and far from overflow.
constexpr uint64_t kMostSteps = uint64_t{1} << 60;

// Servers that saved on their own may disagree. Each trainer then goes on from its earliest place.
absl::Status LoadJob(LoadSource& source, ServerImage& image) {
  std::map<int, TrainerImage> trainers;
  const int files = static_cast<int>(source.files.size());
  image.job.step = UINT64_MAX;
  for (int file = 0; file < files; ++file) {
    const v1::Manifest& manifest = source.Use(file).manifest();
    const ServerIndex writer = source.resharding ? ServerIndex{file, files} : source.server;
    if (manifest.server_index() != writer.index || manifest.server_count() != writer.count) {
      return DataLoss("it was not written by server ", writer);
    }
    if (std::max(manifest.step(), manifest.commits()) > kMostSteps) {
      return DataLoss("its step is out of range");
    }
    image.job.step = std::min(image.job.step, manifest.step());
    image.commits = std::max(image.commits, manifest.commits());
    for (const v1::Trainer& saved : manifest.trainers()) {
      if (saved.rank() < 0 || saved.steps() > kMostSteps) return DataLoss("a trainer is malformed");
      const TrainerImage trainer{saved.rank(), saved.steps(), saved.open_pushes(), saved.position(),
                                 saved.finished()};
      TrainerImage& known = trainers.try_emplace(saved.rank(), trainer).first->second;
      if (trainer.steps < known.steps) known = trainer;
    }
  }
  for (auto& [rank, trainer] : trainers) image.job.trainers.push_back(std::move(trainer));
  return absl::OkStatus();
}

}  // namespace

LoadSource::LoadSource(const std::vector<FileChain>& readers, ServerIndex target,
                       MemoryBudget memory)
    : files(readers),
      server(target),
      budget(std::move(memory)),
      resharding(files[0][0].manifest().server_count() != server.count),
      old_map(static_cast<int>(files.size())),
      map(server.count) {}

absl::StatusOr<ServerImage> LoadImage(LoadSource& source) {
  ServerImage image;
  absl::Status status = LoadJob(source, image);
  if (status.ok()) status = LoadStore(source, image);
  if (status.ok()) status = LoadDenseBlocks(source, image);
  if (status.ok()) status = LoadTables(source, image);
  if (status.ok()) return image;
  // What a running server would refuse cannot have been in one.
  const bool malformed = absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
                         absl::IsUnimplemented(status);
  return malformed ? DataLoss(status.message()) : status;
}

}  // namespace sluice::checkpoint
