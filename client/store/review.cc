#include "client/store/review.h"

#include <map>
#include <memory>
#include <utility>

namespace sluice {
namespace {

// One Review. It is over when its operation is, and each round starts from the answers to the last.
class Reviewer : public std::enable_shared_from_this<Reviewer> {
 public:
  Reviewer(const internal::ClientState& client, OperationPtr operation)
      : map_(client.map),
        shares_folder_(client.has_checkpoints()),
        operation_(std::move(operation)) {
    for (const auto& session : client.sessions) instances_.push_back(session->instance());
  }

  void List() {
    operation_->Round(
        ToEach(v1::Review::LIST),
        [self = shared_from_this()](std::vector<Answer>& lists) { self->Judge(lists); });
  }

 private:
  std::vector<Exchange> ToEach(v1::Review::Phase phase) const {
    std::vector<Exchange> exchanges;
    for (int server = 0; server < map_.servers(); ++server) {
      exchanges.emplace_back(Exchange{server}).request.mutable_review()->set_phase(phase);
    }
    return exchanges;
  }

  void Judge(const std::vector<Answer>& lists) {
    std::vector<Exchange> questions = ToEach(v1::Review::JUDGE);
    frees_ = ToEach(v1::Review::FREE);
    // For each subject, every server's report, which is empty if it has no upload of that.
    std::map<std::string, std::vector<v1::SavedUploads>> reports;
    for (size_t server = 0; server < lists.size(); ++server) {
      v1::Review& free = *frees_[server].request.mutable_review();
      free.set_request(lists[server].response.save());
      for (const v1::Review::Upload& upload : lists[server].response.uploads()) {
        const int home = map_.HomeOfSubject(upload.subject());
        // The server may also be in other lists than this client's, with other homes.
        if (!shares_folder_ && upload.home() != instances_[home]) continue;
        std::vector<v1::SavedUploads>& by_server = reports[upload.subject()];
        by_server.resize(lists.size());
        by_server[server].add_held(upload.id());
        if (upload.saved()) by_server[server].add_saved(upload.id());
        if (upload.saving()) by_server[server].add_saving(upload.id());
        if (upload.pending()) continue;
        *questions[home].request.mutable_review()->add_uploads() = upload;
        *free.add_uploads() = upload;
      }
    }
    for (const auto& [subject, by_server] : reports) {
      v1::Review& question = *questions[map_.HomeOfSubject(subject)].request.mutable_review();
      for (size_t server = 0; server < lists.size(); ++server) {
        for (const v1::SavedUploads& stamp : lists[server].response.saved()) {
          v1::SavedUploads& report = *question.add_saved() = stamp;
          report.set_subject(subject);
          report.MergeFrom(by_server[server]);
        }
      }
    }
    operation_->Round(
        std::move(questions),
        [self = shared_from_this()](std::vector<Answer>& verdicts) { self->Free(verdicts); });
  }

  void Free(const std::vector<Answer>& verdicts) {
    for (Exchange& free : frees_) {
      for (const Answer& verdict : verdicts) {
        free.request.mutable_review()->mutable_outcomes()->MergeFrom(verdict.response.outcomes());
      }
    }
    operation_->Round(std::move(frees_),
                      [operation = operation_](std::vector<Answer>&) { operation->Succeed(); });
  }

  const ShardMap map_;
  const bool shares_folder_;
  const OperationPtr operation_;
  std::vector<uint64_t> instances_;
  std::vector<Exchange> frees_;
};

}  // namespace

void StartReview(internal::ClientState& client) {
  if (!client.may_review.exchange(false)) return;
  const OperationPtr operation =
      Operation::Start(client, "reviewing uploads", client.options.timeout);
  if (operation->ended()) return;
  operation->AtEnd([&client](const absl::Status&) { client.may_review = true; });
  std::make_shared<Reviewer>(client, operation)->List();
}

}  // namespace sluice
