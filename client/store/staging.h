#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "client/call/client_state.h"

// A variable that spans servers, or a published scope, changes in three rounds, so that a reader
// sees the old value or the new one. Stage puts its parts on their servers under a fresh upload id.
// The subject's home server then commits that id. Settle tells every server the outcome, so that
// they free older parts.
namespace sluice {

// Checks the names, and returns each one's key in the write order.
absl::StatusOr<std::vector<uint64_t>> CheckNames(const std::vector<NamedVariable>& variables);

uint32_t PartsOfVariable(const internal::ClientState& client, const Variable& variable);
Variable PartOfVariable(const Variable& variable, uint32_t parts, uint32_t part);

v1::Stage NewStage(const internal::ClientState& client, const std::string& subject);
// Completes the exchanges that have parts with `stage`. Where servers take checkpoints, each must
// say what it has saved of the subject, so each gets one. So does each if there are several
// writers.
std::vector<Exchange> StageRequests(const internal::ClientState& client, const v1::Stage& stage,
                                    internal::ByServer staging);

// Collects what one call staged, committed and replaced, and tells every server in a Settle round.
class UploadOutcomes {
 public:
  void Staged(const v1::Stage& stage) { by_subject_[stage.subject()].set_upload(stage.upload()); }
  void Committed(const std::string& subject, uint64_t commit) {
    by_subject_[subject].set_commit(commit);
  }
  void Replaced(const v1::Response& response);

  // Settles, then ends `operation`. The change is committed whether or not the servers hear of
  // this, so the operation succeeds either way.
  void Finish(const OperationPtr& operation, const Operation::Versions& versions) const;
  // Has the servers free the staged parts of a change that is known not to have been committed.
  void Discard(const Operation& operation) const;

  bool empty() const { return by_subject_.empty(); }

 private:
  std::vector<Exchange> Requests(const Operation& operation) const;

  std::map<std::string, v1::Settle::Outcome> by_subject_;
};

// Notes the commits' answers in the outcomes, and returns the versions that the call reports.
using RecordCommits = std::function<Operation::Versions(std::vector<Answer>&, UploadOutcomes&)>;

// Sends `stages`, runs `on_staged` if it is set, sends `commits`, and then settles.
void StageAndCommit(const OperationPtr& operation, std::vector<Exchange> stages,
                    std::vector<Exchange> commits, UploadOutcomes planned,
                    const RecordCommits& record, const std::function<void()>& on_staged = nullptr);

}  // namespace sluice
