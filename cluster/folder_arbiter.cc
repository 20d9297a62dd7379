// An epoch is won by linking a finished file to that epoch's name, which fails if the name exists.
// That needs no lock, so a server that freezes halfway stops nobody. Old files are removed, and a
// server that was slow may then link one of their names again. That does no harm, since only the
// highest epoch counts.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "cluster/arbiter.h"
#include "core/file.h"
#include "core/hash.h"
#include "core/status.h"
#include "sluice/buffer.h"

namespace sluice {
namespace {

constexpr std::string_view kEpochPrefix = "epoch-";
constexpr uint64_t kEpochsKept = 16;
constexpr uint64_t kMostMapBytes = 16 * kMiB;

class FolderArbiter final : public Arbiter {
 public:
  explicit FolderArbiter(std::string folder) : folder_(std::move(folder)) {}

  absl::StatusOr<v1::ClusterMap> Read() override {
    ASSIGN_OR_RETURN(const std::vector<uint64_t> epochs, ListEpochs());
    v1::ClusterMap map;
    if (epochs.empty()) return map;
    const uint64_t newest = std::ranges::max(epochs);
    ASSIGN_OR_RETURN(const File file, File::Open(PathOf(newest), O_RDONLY));
    ASSIGN_OR_RETURN(const uint64_t size, file.Size());
    std::string bytes(std::min(size, kMostMapBytes), '\0');
    RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(bytes))));
    if (map.ParseFromString(bytes) && map.epoch() == newest) return map;
    return DataLoss(file.path(), " is not a cluster's map; stop the servers, and empty the folder");
  }

  absl::Status Propose(const v1::ClusterMap& next) override {
    ASSIGN_OR_RETURN(const v1::ClusterMap newest, Read());
    if (newest.epoch() + 1 != next.epoch() || (newest.epoch() != 0 && newest.id() != next.id()))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const File file,
                     File::Open(Cat(folder_, "/.proposal-", RandomId()), O_WRONLY | O_CREAT));
    const absl::Cleanup remove_proposal = [&] { unlink(file.path().c_str()); };
    const std::string bytes = next.SerializeAsString();
    RETURN_IF_ERROR(file.Append(bytes));
    RETURN_IF_ERROR(file.Sync());
    const std::string path = PathOf(next.epoch());
    if (link(file.path().c_str(), path.c_str()) != 0)
      return errno == EEXIST ? absl::OkStatus() : FileError("link", path);
    ASSIGN_OR_RETURN(const File folder, File::Open(folder_, O_RDONLY));
    RETURN_IF_ERROR(folder.Sync());
    for (const uint64_t epoch : ListEpochs().value_or(std::vector<uint64_t>())) {
      if (epoch + kEpochsKept < next.epoch()) unlink(PathOf(epoch).c_str());
    }
    return absl::OkStatus();
  }

 private:
  std::string PathOf(uint64_t epoch) const { return Cat(folder_, '/', kEpochPrefix, epoch); }

  absl::StatusOr<std::vector<uint64_t>> ListEpochs() const {
    std::vector<uint64_t> epochs;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder_, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      uint64_t epoch = 0;
      if (name.starts_with(kEpochPrefix) &&
          absl::SimpleAtoi(name.substr(kEpochPrefix.size()), &epoch))
        epochs.push_back(epoch);
    }
    if (error) return Unavailable("cannot list ", folder_, ": ", error.message());
    return epochs;
  }

  const std::string folder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> NewFolderArbiter(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return FailedPrecondition("cannot create ", folder, ": ", error.message());
  return std::make_unique<FolderArbiter>(folder);
}

}  // namespace sluice
