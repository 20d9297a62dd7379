#pragma once

#include <atomic>

#include "server/store/publications.h"
#include "server/store/variables.h"

namespace sluice {

// This server's side of a Review, by which uploads are freed that no writer will settle. Only a
// subject's home knows which of its uploads count, and servers never talk to each other, so a
// server that may hold such uploads asks a client to carry the question there. Thread-safe.
class UploadReview {
 public:
  UploadReview(bool checkpoints, CommitPoint& commit_point, Uploads& uploads,
               EarlierVersions& earlier, const Variables& variables,
               const Publications& publications)
      : checkpoints_(checkpoints),
        commit_point_(commit_point),
        uploads_(uploads),
        earlier_(earlier),
        variables_(variables),
        publications_(publications) {}

  // The client has closed, or has been `silent` for the heartbeat timeout.
  void ClientLeft(uint64_t client, bool silent);
  // Whether to ask this client now. One is asked at a time.
  bool ShouldAsk(const Caller& caller);

  void Serve(Call& call, const v1::Review& review);

 private:
  uint64_t Wanted() const { return clients_left_ + uploads_.reasons_to_review(); }
  uint64_t CurrentUpload(const std::string& subject) const;
  void List(const Caller& caller, v1::Response& response) const;
  void Judge(const v1::Review& review, v1::Response& response);

  const bool checkpoints_;
  CommitPoint& commit_point_;
  Uploads& uploads_;
  EarlierVersions& earlier_;
  const Variables& variables_;
  const Publications& publications_;

  std::atomic<uint64_t> clients_left_ = 0;
  // What Wanted() was at the start of the last Review that ended.
  std::atomic<uint64_t> reviewed_ = 0;
  std::atomic<Deadline> next_request_ = Deadline();
};

// Whether the caller's list makes this server the home of the subject.
bool IsHomeOfSubject(const Caller& caller, const std::string& subject);

}  // namespace sluice
