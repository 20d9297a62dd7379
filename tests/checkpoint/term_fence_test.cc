#include <fcntl.h>

#include "server/checkpoint/folder.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

using checkpoint::FileName;
using checkpoint::Folder;

// Two primaries of one partition, of which the first has not heard that it was replaced.
class ReplacedPrimary : public ::testing::Test {
 protected:
  static constexpr ServerIndex kPartition = {1, 12};
  static constexpr uint64_t kInstance = 77;
  static constexpr uint64_t kRun = 3;
  static constexpr FileName kOlder = {kRun, true, 40, 0, kPartition};
  static constexpr FileName kNewer = {kRun, true, 40, 1, kPartition};

  TempDir dir_;
  Folder replaced_{dir_.path(), kPartition.index, kInstance};
  Folder successor_{dir_.path(), kPartition.index, kInstance};
};

TEST_F(ReplacedPrimary, CannotOverwriteItsSuccessorsNotes) {
  ASSERT_OK(successor_.TakeOver(kPartition, 2));
  for (const Folder::Note note : {Folder::Note::kFinal, Folder::Note::kEnded}) {
    ASSERT_OK(successor_.WriteNote(note, kNewer, kRun));
    EXPECT_FALSE(replaced_.WriteNote(note, kOlder, kRun).ok());
    EXPECT_EQ(successor_.ReadNote(note, kNewer), kNewer);
  }
}

TEST_F(ReplacedPrimary, LosesTheNotesThatItHasBegun) {
  const auto begin = [&](const char* name) {
    return Must(File::Open(dir_ / name, O_WRONLY | O_CREAT));
  };
  const auto finish = [&](const File& partial) {
    return partial.ReplaceAtomically(dir_ / "note", [](const File&) { return absl::OkStatus(); });
  };
  const File of_first_term = begin(".server1.final.partial");
  const File of_later_term = begin(".server1.ended.term1.partial");
  const File of_another_partition = begin(".server11.final.partial");
  ASSERT_OK(successor_.TakeOver(kPartition, 2));
  EXPECT_FALSE(finish(of_first_term).ok());
  EXPECT_FALSE(finish(of_later_term).ok());
  EXPECT_OK(finish(of_another_partition));
}

TEST_F(ReplacedPrimary, LosesTheFileThatItIsWriting) {
  EXPECT_FALSE(
      replaced_.Commit(kOlder, [&](const File&) { return successor_.TakeOver(kPartition, 2); })
          .ok());
  EXPECT_FALSE(successor_.ModifiedAt(kOlder));
  EXPECT_OK(successor_.Commit(kOlder, [](const File&) { return absl::OkStatus(); }));
  EXPECT_TRUE(successor_.ModifiedAt(kOlder));
}

}  // namespace
}  // namespace sluice::test
