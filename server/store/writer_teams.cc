#include "server/store/writer_teams.h"

#include <algorithm>
#include <tuple>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "server/store/description_bytes.h"
#include "server/store/joint_plan.h"

namespace sluice {
namespace {

constexpr size_t kMostDissolved = 64;
constexpr size_t kMostBytesOfReason = 2048;

std::string TopicOfTeam(uint64_t upload) { return Cat("\nteam ", upload); }

absl::Status ReasonToWithdraw(const v1::Join& join) {
  const auto code = static_cast<absl::StatusCode>(join.code());
  const bool passes_on = join.code() > 0 && code <= absl::StatusCode::kUnauthenticated &&
                         code != absl::StatusCode::kCancelled;
  const bool fits = join.error().size() <= kMostBytesOfReason;
  return {passes_on ? code : absl::StatusCode::kAborted,
          Cat("writer ", join.writer().index(),
              " failed, so no version has appeared: ", fits ? join.error() : Quote(join.error()))};
}

// A new primary must give the writers that ask again the plan that the others have.
void WriteAnswers(const std::vector<CallPtr>& offers, Journal& journal) {
  if (!journal.leads()) return;
  v1::JournalEntry entry;
  for (const CallPtr& offer : offers) AddAnswer(entry, *offer);
  journal.Write(std::move(entry));
}

}  // namespace

void WriterTeams::Serve(const CallPtr& call, const v1::Join& join) {
  if (join.phase() == v1::Join::WITHDRAW) {
    Dissolve(join.scope(), join.upload(), ReasonToWithdraw(join));
    call->Finish();
  } else if (join.phase() == v1::Join::WATCH) {
    if (const std::optional<absl::Status> outcome = Watch(call, join)) call->Finish(*outcome);
  } else {
    const std::vector<CallPtr> offers = with_.barriers.Arrive(
        join.scope(), join.writer(), call, "begin to publish " + Quote(join.scope()));
    if (offers.empty()) return;
    const absl::Status status = Form(join.scope(), offers);
    if (status.ok()) WriteAnswers(offers, with_.commit_point.journal());
    for (const CallPtr& offer : offers) offer->Finish(status);
  }
}

absl::Status WriterTeams::Form(const std::string& scope, const std::vector<CallPtr>& offers) {
  Team team = {.upload = RandomId()};
  std::vector<const v1::Join*> requests;
  for (const CallPtr& offer : offers) {
    requests.push_back(&std::get<JoinCommand>(offer->command).request);
    team.clients.push_back(offer->caller.client);
  }
  ASSIGN_OR_RETURN(JointPlan plan, PlanJointVersion(requests));
  ASSIGN_OR_RETURN(team.description, with_.budget.Hold(DescriptionBytes(scope, offers.size())));
  const StoredVersion current = with_.publications.Current(scope);
  v1::Stage stage;
  stage.set_upload(team.upload);
  stage.set_subject(scope + '/');
  stage.set_version(current.version + 1);
  stage.set_base(BaseOfVersion(current.placements, plan.variables));
  stage.set_home(with_.instance);
  for (size_t i = 0; i < offers.size(); ++i) {
    v1::Response& response = offers[i]->reply.response;
    *response.mutable_stage() = stage;
    response.mutable_skipped()->Assign(plan.skipped[i].begin(), plan.skipped[i].end());
  }
  *offers[0]->reply.response.mutable_placements() = std::move(plan.variables);
  for (;;) {
    uint64_t earlier = 0;
    {
      MutexLock lock(mutex_);
      earlier = UploadOfTeam(scope);
      if (earlier == 0) {
        teams_[scope] = std::move(team);
        return absl::OkStatus();
      }
    }
    Dissolve(scope, earlier, Aborted("other writers have begun to publish ", Quote(scope)));
  }
}

std::optional<absl::Status> WriterTeams::Watch(const CallPtr& call, const v1::Join& join) {
  MutexLock lock(mutex_);
  if (with_.uploads.CommitOf(join.upload()) != 0) return absl::OkStatus();
  for (const auto& [upload, why] : dissolved_) {
    if (upload == join.upload()) return why;
  }
  if (with_.commit_point.journal().leads()) {
    RETURN_IF_ERROR(with_.uploads.CheckCommit(join.upload()));
    Rejoin(join, call->caller.client);
  }
  if (UploadOfTeam(join.scope()) != join.upload()) {
    return Aborted("the server no longer knows this publish, which may or may not have applied");
  }
  auto explain = [&join](const Call& late) {
    return DeadlineExceeded("writer 0 did not commit ", Quote(join.scope()), " in ",
                            FormatSeconds(late.timeout));
  };
  const absl::Status parked = with_.waiting.Park(
      TopicOfTeam(join.upload()), {call, [](const CallPtr& woken) { woken->Finish(); }, explain});
  return parked.ok() ? std::nullopt : std::optional(parked);
}

void WriterTeams::Rejoin(const v1::Join& join, uint64_t client) {
  Team& team = teams_.try_emplace(join.scope(), Team{.upload = join.upload()}).first->second;
  if (team.upload != join.upload()) return;
  team.clients.resize(std::max<size_t>(team.clients.size(), join.writer().index() + 1));
  team.clients[join.writer().index()] = client;
}

void WriterTeams::Committed(const std::string& scope, uint64_t upload) {
  {
    MutexLock lock(mutex_);
    if (UploadOfTeam(scope) != upload || teams_.erase(scope) == 0) return;
  }
  with_.waiting.Wake(TopicOfTeam(upload));
}

void WriterTeams::Dissolve(const std::string& scope, uint64_t upload, const absl::Status& why) {
  bool committed = false;
  {
    const CommitPoint::Locks no_commit = with_.commit_point.Lock(CommitPoint::Extent::kNames);
    MutexLock lock(mutex_);
    if (UploadOfTeam(scope) != upload || teams_.erase(scope) == 0) return;
    committed = with_.uploads.CommitOf(upload) != 0;
    if (!committed) {
      v1::JournalEntry entry;
      entry.set_given_up(upload);
      with_.commit_point.journal().Write(std::move(entry));
      with_.uploads.GiveUp(upload);
      if (dissolved_.size() == kMostDissolved) dissolved_.pop_front();
      dissolved_.emplace_back(upload, why);
    }
  }
  with_.waiting.Fail(TopicOfTeam(upload), committed ? absl::OkStatus() : why);
}

void WriterTeams::ClientLost(uint64_t client) {
  std::vector<std::tuple<std::string, uint64_t, size_t>> affected;
  {
    MutexLock lock(mutex_);
    for (const auto& [scope, team] : teams_) {
      const auto writer = std::ranges::find(team.clients, client);
      if (writer != team.clients.end())
        affected.emplace_back(scope, team.upload, writer - team.clients.begin());
    }
  }
  for (const auto& [scope, upload, writer] : affected) {
    Dissolve(
        scope, upload,
        Aborted("writer ", writer, " was lost, so no version of ", Quote(scope), " has appeared"));
  }
}

bool WriterTeams::empty() const {
  MutexLock lock(mutex_);
  return teams_.empty();
}

uint64_t WriterTeams::UploadOfTeam(const std::string& scope) const {
  const auto found = teams_.find(scope);
  return found != teams_.end() ? found->second.upload : 0;
}

}  // namespace sluice
