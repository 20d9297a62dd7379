#include <zlib.h>

#include "absl/strings/str_replace.h"
#include "tests/data/rows.h"
#include "tests/support/process.h"
#include "trainer/data/click_log.h"

namespace sluice::data {
namespace {

using test::Must;
using testing::HasSubstr;

std::string WithoutHeader(const std::string& text) { return text.substr(text.find('\n') + 1); }

// Adds one gzip member to the file.
void AppendGzipped(const std::string& path, const std::string& text) {
  gzFile file = gzopen(path.c_str(), "ab");
  ASSERT_EQ(gzfwrite(text.data(), 1, text.size(), file), text.size());
  ASSERT_EQ(gzclose(file), Z_OK);
}

void ExpectSameData(const Dataset& actual, const Dataset& expected) {
  EXPECT_TRUE(actual.schema() == expected.schema());
  EXPECT_EQ(actual.positive_rows(), expected.positive_rows());
  EXPECT_EQ(EpochRows(actual), EpochRows(expected));
  const BatchOptions shuffled = {.batch = 7, .seed = 3, .window_rows = 64};
  EXPECT_EQ(EpochRows(actual, shuffled, 1), EpochRows(expected, shuffled, 1));
}

TEST(SeveralFiles, ReadAsOneFileWithAllTheirRows) {
  // Blocks have 32 rows. One spans three files here, and one ends where a file does.
  const Dataset parts = Must(Dataset::ParseAll({
      {"a", GenerateClickLog(0, 40)},
      {"b", "\xEF\xBB\xBF" + GenerateClickLog(40, 1)},
      {"c", WithoutHeader(GenerateClickLog(41, 23))},
      {"d", "Day 4\n" + absl::StrReplaceAll(GenerateClickLog(64, 90), {{",", "\t"}})},
  }));
  ExpectSameData(parts, Must(Dataset::Parse("whole", GenerateClickLog(0, 154))));
  EXPECT_THAT(parts.Describe(), HasSubstr("a and 3 more files: 154 rows"));
  EXPECT_THAT(parts.Describe(), HasSubstr("\n  d: 90 rows; a header; skipped 1 title line"));
}

TEST(SeveralFiles, MatchColumnsByNameAndNeedBothClassesOnlyTogether) {
  const Dataset parts = Must(Dataset::ParseAll({{"a", "n,city,y,\n1,Oslo,0,\n2,Rome,0,\n"},
                                                {"b", "Y;new;City;n\n1;x;Oslo;3,5\n1;x;Bern;4"}}));
  ExpectSameData(
      parts, Must(Dataset::Parse("whole", "n,city,y\n1,Oslo,0\n2,Rome,0\n3.5,Oslo,1\n4,Bern,1\n")));
  EXPECT_THAT(parts.Describe(), HasSubstr("the model has no column \"new\""));
}

TEST(SeveralFiles, AColumnMayBeEmptyInTheFirst) {
  const std::string first = "1,5,\n0,6,\n";
  const std::string second = "1,7,x\n0,8,x\n";
  ExpectSameData(Must(Dataset::ParseAll({{"a", first}, {"b", second}}, {.label = "0"})),
                 Must(Dataset::Parse("whole", first + second, {.label = "0"})));
}

TEST(SeveralFiles, MayBeLibsvm) {
  const std::string first = "+1 1:0.5 3:1\n-1 2:4";
  const std::string second = "# day 2\n-1 7:2\n+1 1:-2\n";
  ExpectSameData(Must(Dataset::ParseAll({{"a", first}, {"b", second}})),
                 Must(Dataset::Parse("whole", first + "\n" + second)));
}

TEST(SeveralFiles, ErrorsNameTheFileAtFault) {
  const std::vector<std::vector<std::string>> cases = {
      {"n,y\n1,0\n", "b: ", "\"city\" is missing"},
      {"1,0\n2,1\n", "b: ", "2 cells"},
      {"1,Oslo,0,9\n2,Oslo,1,9\n", "b: ", "4 cells"},
      {"n,city,y\n1,Oslo,0\n1,Oslo,2\n", "b:3:", "\"2\""},
      {"city,n,y\nOslo,5,0\nOslo,many,1\n", "b:3:", "--categorical 0"},
      {"1 2:1\n0 3:1\n", "b ", "LIBSVM"},
      {"", "b ", "empty"},
  };
  for (const std::vector<std::string>& bad : cases) {
    EXPECT_ERROR(
        Dataset::ParseAll({{"a", "n,city,y\n1,Oslo,0\n2,Rome,1\n3,Rome,1\n"}, {"b", bad[0]}}),
        kInvalidArgument, bad[1], bad[2])
        << bad[0];
  }
}

TEST(SeveralFiles, HeadersMustAgreeWhereTheFirstHasNone) {
  EXPECT_ERROR(Dataset::ParseAll({{"a", "1,5,0\n2,6,1\n3,7,1\n"},
                                  {"b", "n,m,y\n1,5,0\n2,6,1\n"},
                                  {"c", "m,n,y\n5,1,0\n6,2,1\n"}}),
               kInvalidArgument, "c: ", "put a file with a header first");
}

TEST(SeveralFiles, ToScoreHaveLabelsInAllOrNone) {
  const test::TempDir folder;
  test::WriteFile(folder / "with", "n,city,y\n1,Oslo,0\n2,Rome,1\n");
  test::WriteFile(folder / "without", "n,city\n1,Oslo\n");
  const Schema schema = Must(Dataset::Open({folder / "with"})).schema();
  EXPECT_ERROR(
      Dataset::OpenLike(schema, {folder / "with", folder / "without"}, {}, Labels::kOptional),
      kInvalidArgument, "only one of");
}

TEST(Gzip, ReadsAsThePlainFileWhateverItsName) {
  const test::TempDir folder;
  const std::string text = GenerateClickLog(0, 12'000);
  AppendGzipped(folder / "packed", "\xEF\xBB\xBF" + text.substr(0, 1000));
  AppendGzipped(folder / "packed", text.substr(1000));
  test::WriteFile(folder / "plain.gz", text);
  const Dataset packed = Must(Dataset::Open({folder / "packed"}));
  const Dataset plain = Must(Dataset::Open({folder / "plain.gz"}));
  EXPECT_EQ(packed.hash(), plain.hash());
  EXPECT_EQ(EpochRows(packed), EpochRows(plain));
}

TEST(Gzip, MayHoldAnotherEncoding) {
  const test::TempDir folder;
  AppendGzipped(folder / "a.gz", "city,y\nK\xF6ln,1\nOslo,0\n");
  ExpectSameData(Must(Dataset::Open({folder / "a.gz"}, {.encoding = "LATIN1"})),
                 Must(Dataset::Parse("plain", "city,y\nKöln,1\nOslo,0\n")));
}

TEST(Gzip, AFileThatIsCutShortOrDamagedIsRefused) {
  const test::TempDir folder;
  AppendGzipped(folder / "a.gz", GenerateClickLog(0, 500));
  const std::string whole = test::ReadFile(folder / "a.gz");
  std::string changed = whole;
  changed[changed.size() / 2] ^= 1;
  for (const std::string& bytes :
       {whole.substr(0, whole.size() / 2), whole.substr(0, whole.size() - 1), changed}) {
    test::WriteFile(folder / "a.gz", bytes);
    EXPECT_ERROR(Dataset::Open({folder / "a.gz"}), kDataLoss, "a.gz", "gzip") << bytes.size();
  }
}

TEST(FixedSchema, FlagsMayRepeatItButNotChangeIt) {
  const std::string text = "id,n,note,y\n1,5,a,4\n2,6,b,5\n3,7,c,1\n";
  const ReadOptions trained = {.label = "y",
                               .positive = "4,5",
                               .negatives = {"1"},
                               .categorical = {"id"},
                               .ignore = {"note"}};
  const Dataset next =
      Must(Dataset::ParseLike(Must(Dataset::Parse("a", text, trained)).schema(), "b", text));
  EXPECT_EQ(next.CheckFlagsFitSchema(trained), absl::OkStatus());
  EXPECT_EQ(next.CheckFlagsFitSchema({}), absl::OkStatus());
  EXPECT_ERROR(next.CheckFlagsFitSchema({.label = "0"}), kFailedPrecondition, "--label", "\"y\"");
  EXPECT_ERROR(next.CheckFlagsFitSchema({.positive = "5"}), kFailedPrecondition, "--positive");
  EXPECT_ERROR(next.CheckFlagsFitSchema({.negatives = {"4"}}), kFailedPrecondition, "--negative");
  EXPECT_ERROR(next.CheckFlagsFitSchema({.categorical = {"n"}}), kFailedPrecondition,
               "--categorical");
  EXPECT_ERROR(next.CheckFlagsFitSchema({.ignore = {"id"}}), kFailedPrecondition, "--ignore");
}

}  // namespace
}  // namespace sluice::data
