#include "server/store/earlier_versions.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sluice {

void EarlierVersions::Replace(const std::string& subject, StoredVersion replaced,
                              MemoryBudget::Lease lease, uint64_t upload,
                              const SaveReports& reports, v1::Response& response) {
  if (!enabled()) return;
  MutexLock lock(mutex_);
  History& history = histories_[subject];
  bool reported = false;
  for (const v1::SavedUploads& report : reports) {
    if (report.subject() != subject) continue;
    AddReport(history, report);
    reported = true;
  }
  // Release 1's clients bring no reports, and would not have the other servers keep anything.
  if (upload != 0 && !reported) return void(histories_.erase(subject));
  history.versions.insert(history.versions.begin(), {std::move(replaced), std::move(lease)});
  const std::vector<uint64_t> keep = Prune(subject, upload, /*just_replaced=*/true);
  if (keep.empty()) return;
  v1::Settle::Outcome& outcome = *response.add_outcomes();
  outcome.set_subject(subject);
  outcome.mutable_keep()->Assign(keep.begin(), keep.end());
}

std::vector<uint64_t> EarlierVersions::Review(const std::string& subject, uint64_t upload,
                                              std::span<const v1::SavedUploads* const> reports) {
  MutexLock lock(mutex_);
  const auto found = histories_.find(subject);
  if (found == histories_.end()) return {};
  for (const v1::SavedUploads* report : reports) AddReport(found->second, *report);
  return Prune(subject, upload, /*just_replaced=*/false);
}

void EarlierVersions::AddReport(History& history, const v1::SavedUploads& report) const {
  if (report.server() >= index_.get().count) return;
  v1::SavedUploads& known = history.reports[static_cast<int>(report.server())];
  if (known.instance() != report.instance() || known.number() <= report.number()) known = report;
}

std::vector<uint64_t> EarlierVersions::Prune(const std::string& subject, uint64_t upload,
                                             bool just_replaced) {
  History& history = histories_.at(subject);
  const ServerIndex here = index_.get();
  const v1::SavedUploads& own = history.reports[here.index] = uploads_.Report(subject);
  // Such a version is whole without the other servers, and so is the one in this server's
  // checkpoint.
  if (upload == 0 && own.uploads().empty()) history.versions.clear();

  std::set<uint64_t> known = {upload};
  for (const Kept& kept : history.versions) known.insert(kept.version.upload());
  std::set<uint64_t> needed;
  const bool in_doubt = std::ssize(history.reports) < here.count;
  // A server that saved no upload of the subject goes back to before it was split.
  bool needs_unsplit = in_doubt;
  for (const auto& [server, report] : history.reports) {
    needed.insert(report.uploads().begin(), report.uploads().end());
    needs_unsplit |= std::none_of(report.uploads().begin(), report.uploads().end(),
                                  [&](uint64_t id) { return known.contains(id); });
  }
  std::vector<Kept> remaining;
  std::vector<uint64_t> keep;
  for (Kept& kept : history.versions) {
    const uint64_t id = kept.version.upload();
    const bool doubted = in_doubt && !(just_replaced && &kept == history.versions.data());
    if (id != 0 ? !needed.contains(id) && !doubted : !std::exchange(needs_unsplit, false)) continue;
    if (id != 0) keep.push_back(id);
    remaining.push_back(std::move(kept));
  }
  history.versions = std::move(remaining);
  if (history.versions.empty() && upload == 0) histories_.erase(subject);
  return keep;
}

std::optional<StoredVersion> EarlierVersions::Find(const std::string& subject,
                                                   std::span<const uint64_t> lost) const {
  MutexLock lock(mutex_);
  const auto found = histories_.find(subject);
  if (found == histories_.end()) return std::nullopt;
  for (const Kept& kept : found->second.versions) {
    if (std::find(lost.begin(), lost.end(), kept.version.upload()) == lost.end())
      return kept.version;
  }
  return std::nullopt;
}

bool EarlierVersions::Has(const std::string& subject) const {
  MutexLock lock(mutex_);
  return histories_.contains(subject);
}

void EarlierVersions::Export(ServerImage& image) const {
  MutexLock lock(mutex_);
  for (const auto& [subject, history] : histories_) {
    for (const Kept& kept : history.versions) image.earlier[subject].push_back(kept.version);
  }
}

void EarlierVersions::Import(const ServerImage& image) {
  MutexLock lock(mutex_);
  for (const auto& [subject, versions] : image.earlier) {
    History& history = histories_[subject] = {};
    for (const StoredVersion& version : versions) history.versions.push_back({version});
  }
}

void EarlierVersions::Clear() {
  MutexLock lock(mutex_);
  histories_.clear();
}

}  // namespace sluice
