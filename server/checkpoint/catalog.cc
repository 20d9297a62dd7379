#include "server/checkpoint/catalog.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/status.h"

namespace sluice::checkpoint {
namespace {

auto GroupKey(const FileName& file) {
  return std::tuple(file.run, file.synchronous, file.synchronous ? file.number : 0, file.again,
                    file.server.count);
}

bool IsNewer(const FileName& a, const FileName& b) {
  return std::pair(GroupKey(a), a.number) > std::pair(GroupKey(b), b.number);
}

uint64_t StepOf(const FileName& file) { return file.synchronous ? file.number : 0; }

}  // namespace

const FileName& Catalog::Group::any() const {
  return std::find_if(by_server.begin(), by_server.end(),
                      [](const FileNames& files) { return !files.empty(); })
      ->front();
}

size_t Catalog::Group::depth() const {
  size_t least = SIZE_MAX;
  for (const FileNames& files : by_server) least = std::min(least, files.size());
  return least;
}

FileName Catalog::Group::Missing() const {
  FileName file = any();
  for (file.server.index = 0; !by_server[file.server.index].empty();) ++file.server.index;
  return file;
}

Catalog::Catalog(FileNames files, Lineages lineages)
    : lineages_(std::move(lineages)), files_(std::move(files)) {
  std::sort(files_.begin(), files_.end(), IsNewer);
  for (const FileName& file : files_) {
    const FileNames& bases = LineageOf(file).bases;
    const auto lost =
        std::find_if(bases.begin(), bases.end(), [&](const FileName& base) { return !Has(base); });
    if (lost != bases.end()) {
      orphans_.push_back({file, *lost});
      continue;
    }
    if (groups_.empty() || GroupKey(file) != GroupKey(groups_.back().any())) {
      groups_.push_back({std::vector<FileNames>(file.server.count)});
    }
    groups_.back().by_server[file.server.index].push_back(file);
  }
}

const Lineage& Catalog::LineageOf(const FileName& file) const {
  static const Lineage kNone;
  const auto found = lineages_.find(file.ToString());
  return found != lineages_.end() ? found->second : kNone;
}

Catalog Catalog::Without(const FileNames& unusable) const {
  FileNames rest = files_;
  for (const FileName& file : unusable) std::erase(rest, file);
  return Catalog(std::move(rest), lineages_);
}

absl::StatusOr<FileNames> Catalog::Newest(ServerIndex server) const {
  for (const Group& group : groups_) {
    const FileName& any = group.any();
    if (!any.synchronous && any.server.count == server.count) {
      const FileNames& own = group.by_server[server.index];
      if (!own.empty()) return FileNames{own[0]};
      continue;
    }
    if (any.synchronous && group.depth() == 0) continue;
    FileNames chosen;
    for (const FileNames& files : group.by_server) {
      if (files.empty()) {
        return FailedPrecondition("the newest checkpoint is from ", any.server.count,
                                  " servers, but server ", chosen.size(), " saved nothing; start ",
                                  any.server.count, " servers, and run `sluice checkpoint` first");
      }
      chosen.push_back(files[0]);
    }
    return chosen;
  }
  return FileNames();
}

absl::StatusOr<uint64_t> Catalog::JobOf(const FileNames& files) const {
  const FileName* first = nullptr;
  for (const FileName& file : files) {
    const uint64_t job = LineageOf(file).job;
    if (!file.synchronous || job == 0) continue;
    if (first == nullptr) first = &file;
    if (job == LineageOf(*first).job) continue;
    return FailedPrecondition(first->ToString(), " and ", file.ToString(),
                              " were saved by different jobs; keep one job's files in a folder");
  }
  return first != nullptr ? LineageOf(*first).job : 0;
}

size_t Catalog::CountNewer(const FileName& file) const {
  size_t count = 0;
  for (const Group& group : groups_) {
    if (group.depth() == 0) continue;
    const FileNames& own = group.by_server[file.server.index % group.by_server.size()];
    for (const FileName& other : own) count += IsNewer(other, file) ? 1 : 0;
  }
  return count;
}

std::vector<Catalog::Orphan> Catalog::NewerOrphans() const {
  std::vector<Orphan> newer = orphans_;
  std::erase_if(newer, [&](const Orphan& orphan) { return CountNewer(orphan.file) > 0; });
  return newer;
}

FileNames Catalog::MissingFromNewer() const {
  FileNames missing;
  for (const Group& group : groups_) {
    if (!group.any().synchronous || group.depth() > 0) break;
    missing.push_back(group.Missing());
  }
  return missing;
}

std::optional<FileName> Catalog::MissingFromAll() const {
  const auto complete = [](const Group& group) { return group.depth() > 0; };
  if (empty() || std::any_of(groups_.begin(), groups_.end(), complete)) return std::nullopt;
  return orphans_.empty() ? groups_[0].Missing() : orphans_[0].lost_base;
}

std::optional<FileName> Catalog::NewestOfStep(const FileName& like) const {
  for (const FileName& file : files_) {
    if (file.IsSameStep(like)) return file;
  }
  return std::nullopt;
}

std::optional<FileName> Catalog::NewestOfServer(const FileName& like) const {
  for (const FileName& file : files_) {
    if (file.IsSameStep(like) && file.server == like.server) return file;
  }
  return std::nullopt;
}

int Catalog::NewestServerCount() const {
  for (const Group& group : groups_) {
    if (!group.any().synchronous || group.depth() > 0) return group.any().server.count;
  }
  return 0;
}

bool Catalog::Has(const FileName& file) const {
  const auto [first, last] = std::equal_range(files_.begin(), files_.end(), file, IsNewer);
  return std::find(first, last, file) != last;
}

FileName Catalog::NextSave(ServerIndex server) const {
  FileName next{.run = LastRun() + 1, .number = 1, .server = server};
  if (files_.empty() || files_[0].synchronous || files_[0].server.count != server.count)
    return next;
  next.run = LastRun();
  for (const FileName& file : files_) {
    if (GroupKey(file) == GroupKey(next) && file.server == server) {
      next.number = std::max(next.number, file.number + 1);
    }
  }
  return next;
}

// Damage to a base takes every checkpoint that builds on it, so one from before the base stays.
size_t Catalog::CountToKeep(int keep) const {
  size_t count = keep;
  const auto newest = std::find_if(groups_.begin(), groups_.end(),
                                   [](const Group& group) { return group.depth() > 0; });
  if (keep == 1 || newest == groups_.end()) return count;
  for (const FileNames& files : newest->by_server) {
    count = std::max(count, LineageOf(files[0]).bases.size() + 2);
  }
  return count;
}

FileNames Catalog::Kept(size_t keep) const {
  FileNames kept;
  size_t newer = 0;
  std::optional<uint64_t> complete_step;
  for (const Group& group : groups_) {
    if (group.depth() > 0) {
      complete_step = std::max<std::optional<uint64_t>>(complete_step, StepOf(group.any()));
    }
  }
  for (const Group& group : groups_) {
    size_t wanted = keep - std::min(keep, newer);
    if (group.any().synchronous && group.depth() == 0) {
      // No server gets more than one save ahead of another. And what an earlier run saved beyond
      // every complete checkpoint may be all that is left of it, for someone to complete from a
      // copy.
      const bool under_way = newer == 0 && &group - groups_.data() < 2;
      const bool only_copy = group.any().run < LastRun() && StepOf(group.any()) > complete_step;
      wanted = under_way || only_copy ? 1 : 0;
    }
    for (const FileNames& files : group.by_server) {
      kept.insert(kept.end(), files.begin(), files.begin() + std::min(wanted, files.size()));
    }
    newer += group.depth();
  }
  // The final files of a step can have many names, if partitions changed hands as servers stopped.
  for (const FileName& file : files_) {
    if (!file.IsSameStep(files_[0])) break;
    if (file == NewestOfServer(file)) kept.push_back(file);
  }
  for (const auto& [file, lost_base] : orphans_) {
    if (CountNewer(file) < keep || StepOf(file) > complete_step) kept.push_back(file);
  }
  return kept;
}

FileNames Catalog::Obsolete(int keep) const {
  std::set<std::string> needed;
  for (const FileName& file : Kept(CountToKeep(keep))) {
    needed.insert(file.ToString());
    for (const FileName& base : LineageOf(file).bases) needed.insert(base.ToString());
  }
  FileNames obsolete = files_;
  std::erase_if(obsolete, [&](const FileName& file) { return needed.contains(file.ToString()); });
  return obsolete;
}

}  // namespace sluice::checkpoint
