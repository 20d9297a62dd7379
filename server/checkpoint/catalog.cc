#include "server/checkpoint/catalog.h"

#include <algorithm>
#include <charconv>
#include <string_view>
#include <tuple>

#include "core/hash.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Takes `word` and the number after it from the front of `text`.
template <typename Number>
bool TakeField(std::string_view& text, std::string_view word, Number& number) {
  if (!text.starts_with(word)) return false;
  const auto [rest, error] =
      std::from_chars(text.data() + word.size(), text.data() + text.size(), number);
  if (error == std::errc()) text.remove_prefix(rest - text.data());
  return error == std::errc();
}

auto GroupKey(const FileName& file) {
  return std::tuple(file.run, file.synchronous, file.synchronous ? file.number : 0, file.again,
                    file.server.count);
}

}  // namespace

std::optional<FileName> FileName::Parse(const std::string& text) {
  FileName name;
  std::string_view rest = text;
  if (!TakeField(rest, "run", name.run)) return std::nullopt;
  name.synchronous = TakeField(rest, "-step", name.number);
  if (name.synchronous) TakeField(rest, "-again", name.again);
  const bool parsed = (name.synchronous || TakeField(rest, "-save", name.number)) &&
                      TakeField(rest, "-server", name.server.index) &&
                      TakeField(rest, "of", name.server.count);
  const ServerIndex server = name.server;
  if (!parsed || server.index < 0 || server.index >= server.count || server.count > kShards ||
      name.ToString() != text) {
    return std::nullopt;
  }
  return name;
}

std::string FileName::ToString() const {
  return Cat("run", run, synchronous ? "-step" : "-save", number,
             again != 0 ? Cat("-again", again) : "", "-server", server.index, "of", server.count,
             ".ckpt");
}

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

Catalog::Catalog(FileNames files) : files_(std::move(files)) {
  std::sort(files_.begin(), files_.end(), [](const FileName& a, const FileName& b) {
    return std::pair(GroupKey(a), a.number) > std::pair(GroupKey(b), b.number);
  });
  for (size_t i = 0; i < files_.size(); ++i) {
    if (i == 0 || GroupKey(files_[i]) != GroupKey(files_[i - 1])) {
      groups_.push_back({std::vector<FileNames>(files_[i].server.count)});
    }
    groups_.back().by_server[files_[i].server.index].push_back(files_[i]);
  }
}

Catalog Catalog::Without(const FileNames& unusable) const {
  FileNames rest = files_;
  for (const FileName& file : unusable) std::erase(rest, file);
  return Catalog(std::move(rest));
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
  return groups_[0].Missing();
}

std::optional<FileName> Catalog::NewestOfStep(const FileName& like) const {
  for (const FileName& file : files_) {
    if (file.IsSameStep(like)) return file;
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
  return std::find(files_.begin(), files_.end(), file) != files_.end();
}

FileName Catalog::NextSave(ServerIndex server) const {
  FileName next{.run = LastRun() + 1, .number = 1, .server = server};
  if (files_.empty() || files_[0].synchronous || files_[0].server.count != server.count)
    return next;
  next.run = LastRun();
  const FileNames& own = groups_[0].by_server[server.index];
  if (!own.empty()) next.number = own[0].number + 1;
  return next;
}

FileNames Catalog::Obsolete(int keep) const {
  FileNames obsolete;
  size_t newer = 0;
  std::optional<uint64_t> complete_step;
  for (const Group& group : groups_) {
    if (group.depth() > 0)
      complete_step = std::max<std::optional<uint64_t>>(complete_step, group.step());
  }
  for (const Group& group : groups_) {
    size_t wanted = keep - std::min<size_t>(keep, newer);
    if (group.any().synchronous && group.depth() == 0) {
      // No server gets more than one save ahead of another. And what an earlier run saved beyond
      // every complete checkpoint may be all that is left of it, for someone to complete from a
      // copy.
      const bool under_way = newer == 0 && &group - groups_.data() < 2;
      const bool only_copy = group.any().run < LastRun() && group.step() > complete_step;
      wanted = under_way || only_copy ? 1 : 0;
    }
    for (const FileNames& files : group.by_server) {
      obsolete.insert(obsolete.end(), files.begin() + std::min(wanted, files.size()), files.end());
    }
    newer += group.depth();
  }
  return obsolete;
}

}  // namespace sluice::checkpoint
