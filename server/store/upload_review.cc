#include "server/store/upload_review.h"

#include <algorithm>
#include <map>

#include "cluster/shard_map.h"

namespace sluice {
namespace {

// Leaves the client that was asked some time, and bounds the work where every save calls for a
// Review.
constexpr absl::Duration kBetweenReviews = absl::Seconds(2);

}  // namespace

bool IsHomeOfSubject(const Caller& caller, const std::string& subject) {
  if (caller.server_count <= 1 || caller.server_count > kShards) return true;
  return ShardMap(caller.server_count).HomeOfSubject(subject) == caller.server_index;
}

void UploadReview::ClientLeft(uint64_t client, bool silent) {
  if (uploads_.empty()) return;
  const CommitPoint::Locks no_commit = commit_point_.Lock(CommitPoint::Extent::kNames);
  commit_point_.journal().WriteClient(client, v1::JournalEntry::Client::LEFT);
  // One that died may also have replaced or deleted a variable without saying so here.
  if (uploads_.Abandon(client) || silent) ++clients_left_;
}

bool UploadReview::ShouldAsk(const Caller& caller) {
  if (caller.read_only || caller.server_count <= 1 || reviewed_ == Wanted()) return false;
  Deadline due = next_request_;
  return Clock::now() >= due && next_request_.compare_exchange_strong(due, After(kBetweenReviews));
}

void UploadReview::Serve(Call& call, const v1::Review& review) {
  v1::Response& response = call.reply.response;
  const CommitPoint::Locks no_commit = commit_point_.Lock(CommitPoint::Extent::kNames);
  if (review.phase() == v1::Review::LIST) return List(call.caller, response);
  commit_point_.journal().WriteCalls(std::array{&call});
  if (review.phase() == v1::Review::JUDGE) return Judge(review, response);
  uploads_.Free(review.uploads(), review.outcomes());
  reviewed_ = std::clamp<uint64_t>(review.request(), reviewed_, Wanted());
}

uint64_t UploadReview::CurrentUpload(const std::string& subject) const {
  return subject.ends_with('/') ? publications_.UploadOf(subject) : variables_.UploadOf(subject);
}

void UploadReview::List(const Caller& caller, v1::Response& response) const {
  response.set_save(Wanted());
  if (checkpoints_) {
    // It is taken first. A save that begins after it only adds uploads to the list.
    (*response.add_saved() = uploads_.Report("")).set_server(caller.server_index);
  }
  for (v1::Review::Upload& upload : uploads_.List()) {
    // A client that listed this server alone has made it the home of what it wrote.
    const bool other_home = !IsHomeOfSubject(caller, upload.subject());
    if (other_home && (CurrentUpload(upload.subject()) != 0 || earlier_.Has(upload.subject())))
      continue;
    if (checkpoints_) upload.clear_home();
    *response.add_uploads() = std::move(upload);
  }
}

void UploadReview::Judge(const v1::Review& review, v1::Response& response) {
  std::map<std::string, std::vector<const v1::SavedUploads*>> reports;
  for (const v1::SavedUploads& report : review.saved())
    reports[report.subject()].push_back(&report);
  std::map<std::string, const v1::Settle::Outcome*> outcomes;
  for (const v1::Review::Upload& upload : review.uploads()) {
    const v1::Settle::Outcome*& known = outcomes[upload.subject()];
    if (known == nullptr) {
      v1::Settle::Outcome& outcome = *response.add_outcomes();
      outcome.set_subject(upload.subject());
      outcome.set_upload(CurrentUpload(upload.subject()));
      outcome.set_commit(uploads_.CommitOf(outcome.upload()));
      for (const uint64_t id :
           earlier_.Review(upload.subject(), outcome.upload(), reports[upload.subject()])) {
        outcome.add_keep(id);
      }
      for (const uint64_t id : publications_.HistoryOf(upload.subject())) outcome.add_history(id);
      known = &outcome;
    }
    if (upload.id() != known->upload() && std::ranges::count(known->keep(), upload.id()) == 0 &&
        std::ranges::count(known->history(), upload.id()) == 0) {
      uploads_.GiveUp(upload.id());
    }
  }
}

}  // namespace sluice
