#include "server/checkpoint/lineage_cache.h"

#include <sys/stat.h>

#include "core/status.h"
#include "server/checkpoint/file_format.h"

namespace sluice::checkpoint {
namespace {

absl::StatusOr<Lineage> ReadLineage(const std::string& path) {
  ASSIGN_OR_RETURN(const v1::Preamble preamble, FileReader::ReadPreambleOf(path));
  Lineage lineage = {.job = preamble.job()};
  for (const v1::Preamble::Base& base : preamble.bases()) {
    if (const auto name = FileName::Parse(base.name())) lineage.bases.push_back(*name);
  }
  return lineage;
}

}  // namespace

Lineages LineageCache::Read(const std::string& folder, const FileNames& files,
                            absl::Status& unread) {
  Lineages lineages;
  std::map<Identity, Lineage> present;
  MutexLock lock(mutex_);
  for (const FileName& file : files) {
    const std::string name = file.ToString();
    const std::string path = Cat(folder, '/', name);
    struct stat info {};
    stat(path.c_str(), &info);
    Identity identity = {name, info.st_ino, info.st_size, info.st_mtim.tv_sec,
                         info.st_mtim.tv_nsec};
    const auto found = known_.find(identity);
    const absl::StatusOr<Lineage> lineage =
        found != known_.end() ? found->second : ReadLineage(path);
    if (lineage.ok()) {
      lineages[name] = present[std::move(identity)] = *lineage;
    } else if (!absl::IsDataLoss(lineage.status()) && !absl::IsNotFound(lineage.status())) {
      unread.Update(lineage.status());
    }
  }
  known_.swap(present);
  return lineages;
}

}  // namespace sluice::checkpoint
