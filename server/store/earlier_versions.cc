#include "server/store/earlier_versions.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

using UploadIds = google::protobuf::RepeatedField<uint64_t>;

bool Lists(const UploadIds& ids, uint64_t id) {
  return std::find(ids.begin(), ids.end(), id) != ids.end();
}

// `uploads` has that of each version, the newest first. Marks the versions that a server needs if
// it comes back with `saved`: those down to the newest that is whole, and the newest before that
// which has no upload. One that is not whole stays because the checkpoint still leads through it,
// and because the report that lacks it may be older than it.
void MarkNeeded(const std::vector<uint64_t>& uploads, const std::vector<bool>& whole,
                const UploadIds& saved, std::vector<bool>& needed) {
  bool has_unsplit = false;
  for (size_t i = 0; i < uploads.size(); ++i) {
    if (uploads[i] == 0) {
      if (!std::exchange(has_unsplit, true)) needed[i] = true;
    } else if (Lists(saved, uploads[i])) {
      needed[i] = true;
      if (whole[i]) return;
    }
  }
}

}  // namespace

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
  history.reports[here.index] = uploads_.Report(subject);
  // Such a version is whole without the other servers, and so is the one in this server's
  // checkpoint.
  if (upload == 0 && !uploads_.IsSavedAsSplit(subject)) history.versions.clear();

  // The current version comes first in these three.
  std::vector<uint64_t> uploads = {upload};
  for (const Kept& kept : history.versions) uploads.push_back(kept.version.upload());
  std::vector<bool> whole(uploads.size(), true);
  std::vector<bool> needed(uploads.size());
  for (const auto& [server, report] : history.reports) {
    for (size_t i = 0; i < uploads.size(); ++i)
      whole[i] = whole[i] && Lists(report.held(), uploads[i]);
  }
  for (const auto& [server, report] : history.reports) {
    MarkNeeded(uploads, whole, report.saved(), needed);
    if (!report.saving().empty()) MarkNeeded(uploads, whole, report.saving(), needed);
  }
  // After a restart, a server that has not reported yet may need any that was kept before.
  const bool in_doubt = std::ssize(history.reports) < here.count;
  std::vector<Kept> remaining;
  std::vector<uint64_t> keep;
  for (size_t i = 1; i < uploads.size(); ++i) {
    if (!needed[i] && !(in_doubt && (i > 1 || !just_replaced))) continue;
    if (uploads[i] != 0) keep.push_back(uploads[i]);
    remaining.push_back(std::move(history.versions[i - 1]));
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
