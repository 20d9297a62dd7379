#include "server/checkpoint/run_switcher.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace sluice::checkpoint {
namespace {

using Round = sluice::v1::Resume;

constexpr char kRunTopic[] = "\nrun";
// Far beyond any job, and far from overflow.
constexpr uint64_t kMostRuns = uint64_t{1} << 60;

absl::StatusOr<FileNames> ParseFileNames(const std::vector<std::string>& texts) {
  FileNames names;
  for (const std::string& text : texts) {
    const std::optional<FileName> name = FileName::Parse(text);
    if (!name) return InvalidArgument(Quote(text), " is not the name of a checkpoint's file");
    if (!name->synchronous) return FileNames();
    const ServerIndex expected = {static_cast<int>(names.size()), static_cast<int>(texts.size())};
    if (name->server != expected) return InvalidArgument("the files do not make one checkpoint");
    names.push_back(*name);
  }
  return names;
}

}  // namespace

void RunSwitcher::Serve(const CallPtr& call, const ResumeCommand& resume) {
  if (resume.phase != Round::BEGIN && resume.phase != Round::FOLLOW &&
      resume.phase != Round::SAVE) {
    return Answer(call, resume);
  }
  auto on_checkpoint_thread = [this, &resume](const CallPtr& woken) {
    const absl::Status status = Switch(resume);
    status.ok() ? Answer(woken, resume) : woken->Finish(status);
  };
  auto explain = [](const Call& late) {
    return DeadlineExceeded("the server is still busy with a checkpoint after ",
                            FormatSeconds(late.timeout));
  };
  absl::Status status = engine_.job.Resume(*call, resume);
  if (status.ok() && engine_.options.mode != Mode::kSync) {
    status = FailedPrecondition("only a synchronous job has runs");
  }
  if (status.ok()) status = engine_.waiting.Park(kRunTopic, {call, on_checkpoint_thread, explain});
  status.ok() ? wake_() : call->Finish(status);
}

void RunSwitcher::ServeWaitingCalls() { engine_.waiting.Wake(kRunTopic); }

void RunSwitcher::Answer(const CallPtr& call, const ResumeCommand& resume) {
  call->reply.response.clear_standing();
  const absl::Status status = engine_.job.Resume(*call, resume);
  sluice::v1::Standing& standing = *call->reply.response.mutable_standing();
  if (standing.fresh() && standing.run() != 0) {
    // A server that followed the start of this run now would lose what it has saved in it.
    const absl::StatusOr<Catalog> catalog = folder_.Scan();
    standing.set_fresh(!catalog.ok() || catalog->LastRun() < standing.run());
  }
  for (const FileName& name : restorer_.origin()) {
    standing.add_files(name.ToString());
  }
  call->Finish(status);
}

absl::Status RunSwitcher::Switch(const ResumeCommand& resume) {
  if (std::max(resume.run, resume.above) > kMostRuns) return InvalidArgument("no such run");
  const ServerIndex server = engine_.index.get();
  if (!server.known()) {
    return FailedPrecondition("the client has not said where this server stands");
  }
  if (resume.phase == Round::BEGIN) return BeginRun(resume, server);
  if (resume.phase == Round::FOLLOW) return FollowRun(resume, server);
  return SaveBeforeLeaving(resume, server);
}

// A checkpoint from before the first trainer came is no reason to undo what was changed after it.
bool RunSwitcher::CanKeepState(const FileNames& files) {
  if (engine_.job.run() == 0 && !files.empty() && saver_.HasJustSaved(files[0]))
    restorer_.Adopt(files);
  return restorer_.Holds(files);
}

void RunSwitcher::BeginRunWithSameState(uint64_t run) {
  sluice::v1::JournalEntry entry;
  entry.mutable_run()->set_number(run);
  for (const FileName& file : restorer_.origin()) entry.mutable_run()->add_files(file.ToString());
  // A copy then has both the entry and the run, or neither.
  const CommitPoint::Locks no_copy = engine_.commit_point.Lock(CommitPoint::Extent::kNames);
  engine_.commit_point.journal().Write(std::move(entry));
  engine_.job.BeginRun(run);
}

absl::Status RunSwitcher::BeginRun(const ResumeCommand& resume, ServerIndex server) {
  const uint64_t current = engine_.job.run();
  if (current != resume.run) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  const uint64_t run = std::max({catalog.LastRun(), resume.above, current}) + 1;
  ASSIGN_OR_RETURN(const FileNames newest, catalog.Newest(server));
  if (CanKeepState(newest)) {
    // The folder also has no checkpoint once the only one has lost a file. ReadNewest tells the two
    // apart, so that the job does not silently start from nothing.
    if (newest.empty()) RETURN_IF_ERROR(ReadNewest(folder_, server, engine_.budget).status());
    BeginRunWithSameState(run);
  } else {
    RETURN_IF_ERROR(restorer_.LoadNewest(server, run));
  }
  WarnOfIncomplete(folder_, catalog);
  return absl::OkStatus();
}

absl::Status RunSwitcher::FollowRun(const ResumeCommand& resume, ServerIndex server) {
  ASSIGN_OR_RETURN(FileNames files, ParseFileNames(resume.files));
  if (resume.run <= engine_.job.run()) return absl::OkStatus();
  if (files.empty()) {
    // Files that each server saved by itself need no agreement.
    ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
    ASSIGN_OR_RETURN(files, catalog.Newest(server));
    if (!files.empty() && files[0].synchronous) files.clear();
  }
  if (!CanKeepState(files)) {
    return restorer_.Load(server, resume.run,
                          [&] { return ReadCheckpoint(folder_, files, server, engine_.budget); });
  }
  BeginRunWithSameState(resume.run);
  return absl::OkStatus();
}

absl::Status RunSwitcher::SaveBeforeLeaving(const ResumeCommand& resume, ServerIndex server) {
  if (resume.run == 0 || engine_.job.run() != resume.run) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  FileName name = saver_.names().OfNextSave(catalog, server);
  const bool completes = std::all_of(resume.absent.begin(), resume.absent.end(), [&](int index) {
    name.server.index = index;
    const std::optional<FileName> final_file = folder_.ReadNote(Folder::Note::kFinal, name);
    return catalog.Has(name) || (final_file && catalog.Has(*final_file));
  });
  // If that fails, the checkpoint before is still there.
  if (completes) saver_.SaveFinal(server).IgnoreError();
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint
