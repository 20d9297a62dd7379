#include <cmath>
#include <random>

#include "absl/strings/str_replace.h"
#include "tests/data/rows.h"
#include "tests/support/process.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

using test::Must;

const std::string kHeader = "age,city,pay,class\n";
const std::string kBody =
    "39,Köln,1200.5,<=50K\n"
    "50,New York,-3.25,>50K\n"
    ",Köln,80,<=50K\n"
    "28,,7.75,>50K\n"
    "41,Oslo,9.5,<=50K\n"
    "33,Oslo,11.5,<=50K\n";
const std::string kTable = kHeader + kBody;
const ReadOptions kRich = {.positive = ">50K"};

absl::StatusOr<Dataset> ParseTable(const std::string& text, const ReadOptions& options = kRich) {
  return Dataset::Parse("t.csv", text, options);
}

absl::StatusOr<Dataset> ParseHeldOut(const std::string& text, Labels labels = Labels::kRequired) {
  return Dataset::ParseLike(Must(ParseTable(kTable)).schema(), "u.csv", text, {}, labels);
}

using Edits = std::initializer_list<std::pair<absl::string_view, absl::string_view>>;

std::string Edited(Edits edits, const std::string& text = kTable) {
  return absl::StrReplaceAll(text, edits);
}

// The text is all below U+0100.
std::string InLatin1(const std::string& text) { return Edited({{"ö", "\xF6"}}, text); }

std::string InUtf16(const std::string& text) {
  std::string wide = "\xFF\xFE";
  for (const char c : InLatin1(text)) wide += {c, '\0'};
  return wide;
}

TEST(Table, LearnsKindsAndStatistics) {
  const Dataset dataset = Must(ParseTable(kTable));
  EXPECT_EQ(dataset.Describe(),
            "t.csv: 6 rows, 2 labelled \">50k\" in column \"class\"; 2 numeric and 1 categorical "
            "columns; a header");
  const std::vector<Row> rows = EpochRows(dataset);
  EXPECT_FLOAT_EQ(rows[1].dense[0], (50 - 38.2) / std::sqrt(55.76));
  EXPECT_EQ(rows[2].dense[0], 0);
  EXPECT_EQ(rows[0].ids[1], rows[2].ids[1]);
  EXPECT_NE(rows[0].ids[1], rows[1].ids[1]);
  EXPECT_NE(rows[2].ids[0], rows[3].ids[1]);
  EXPECT_EQ(rows[0].label, 0);
  EXPECT_EQ(rows[1].label, 1);
}

TEST(Table, FilesAsPeopleSaveThemGiveTheCleanResult) {
  const std::vector<Row> clean = EpochRows(Must(ParseTable(kTable)));
  for (const std::string& text : {
           kBody,
           "\xEF\xBB\xBF" + kTable,
           "\xEF\xBB\xBF" + kBody,
           InUtf16(kTable),
           "|1x3 Cross validator\n" + kBody,
           "Census, 1994\n\n" + kTable,
           "Census,,,\nExported by,me,,\n,,,\n" + kTable,
           "# one, two, three\n" + kBody,
           "sep=;\n" + Edited({{",", ";"}}),
           "```csv\n" + kTable + "```\n",
           kTable + ",,,\n \n\n\x1A",
           kTable.substr(0, kTable.size() - 1),
           Edited({{"\n", "\r\n"}}),
           Edited({{"\n", "\r"}}),
           Edited({{"\n", "\n\n"}}),
           Edited({{"\n", ",\n"}}),
           Edited({{",", " , "}}),
           Edited({{",", "\t"}}),
           Edited({{",", "|"}}),
           Edited({{",", ";"}, {".", ","}}),
           Edited({{",", ";"}, {".", ","}}, kBody),
           Edited({{"New York", "\"New York\""}, {",,", "  ? "}, {"\n,", "\nNA "}, {",", "  "}}),
           "\"" + Edited({{",", "\", \""}, {"\n", "\"\n\""}}) + "\"",
           Edited({{"K\n", "K.\n"}}),
           Edited({{"7.75,>50K", "7.75,>50k."}}),
           Edited({{",,", ",?,"}, {"\n,", "\nNaN,"}}),
           Edited({{"1200.5", "\"$1,200.50\""}, {"-3.25", "(3.25)"}, {"80", "8e1"}}),
           Edited({{"39,Köln", "３９,Ko\u0308ln"}, {"New York", "New\u00A0York"}}),
       }) {
    SCOPED_TRACE(text);
    EXPECT_EQ(EpochRows(Must(ParseTable(text))), clean);
    EXPECT_EQ(EpochRows(Must(ParseHeldOut(text))), clean);
  }
  const ReadOptions latin = {.positive = ">50K", .encoding = "WINDOWS-1252"};
  EXPECT_EQ(EpochRows(Must(ParseTable(InLatin1(kTable), latin))), clean);
}

TEST(Table, QuotesHoldDelimitersQuotesAndLineEnds) {
  const std::string text =
      "a,y\n\"x,\"\"\r\nz\",1\n\"x,\"\"\nz\",0\n5\" nail,0\n\"5\"\" nail\",1\n";
  const std::vector<Row> rows = EpochRows(Must(ParseTable(text, {})));
  ASSERT_EQ(rows.size(), 4);
  EXPECT_EQ(rows[0].ids, rows[1].ids);
  EXPECT_EQ(rows[2].ids, rows[3].ids);
  EXPECT_ERROR(ParseTable(text + "short\n", {}), kInvalidArgument, "t.csv:8:");
}

TEST(Table, RowsMayCrossAnyReadBoundary) {
  for (size_t size = 262'129; size < 262'139; ++size) {
    const std::string text =
        "a,y\r\n\"" + std::string(size, 'x') + "\"\"\n\",1\r\nb,0\r\nb,2,2\r\n";
    EXPECT_ERROR(ParseTable(text, {.header = true, .delimiter = ","}), kInvalidArgument,
                 "t.csv:5:");
  }
}

TEST(Table, ErrorsNameFileLineAndCause) {
  const std::vector<std::vector<std::string>> cases = {
      {"", "t.csv", "empty"},
      {kHeader, "t.csv", "no data rows"},
      {"\x28\xB5\x2F\xFD", "t.csv", "zstd"},
      {"1\n0\n1\n", "t.csv", "delimiter"},
      {InLatin1(kTable), "t.csv:2:", "--encoding"},
      {InUtf16(kTable).substr(2), "t.csv", "UTF-16"},
      {Edited({{"41,Oslo,", "41,"}}), "t.csv:6:", "3 cells"},
      {Edited({{"39,Köln,", "39,"}}, kBody), "t.csv:1:", "3 cells"},
      {Edited({{"New York", "New York, NY"}}), "t.csv:3:", "5 cells"},
      {Edited({{"New York", "\"New York"}}), "t.csv:3:", "quote"},
      {Edited({{"New York", "\"New York"}, {"41,", "41,\""}}), "t.csv:3:", "quote"},
      {Edited({{"41", "about 41"}}), "t.csv:6:", "\"age\""},
      {Edited({{"39", "about 39"}}, kBody), "t.csv:1:", "about 39"},
      {kHeader + "years,,EUR,\n" + kBody, "t.csv:2:", "label is missing"},
      {Edited({{"80,<=50K", "80,<50K"}}), "t.csv:4:", "\"<50K\""},
      {Edited({{">50K", "<=50K"}}), "t.csv", "both classes"},
      {Edited({{">50K", "rich"}}), "t.csv", "\"rich\" (2 rows)"},
      {"a;y\n1.234;>50K\n950;no\n", "t.csv:2:", "--decimal"},
      {"id,2019,y\n1,5,>50K\n2,6,no\n", "t.csv:1:", "--header"},
  };
  for (const std::vector<std::string>& bad : cases) {
    EXPECT_ERROR(ParseTable(bad[0]), kInvalidArgument, bad[1], bad[2]) << bad[0];
  }
  EXPECT_ERROR(ParseTable(kTable, {}), kInvalidArgument, "--positive");
  EXPECT_ERROR(Dataset::Open({"/absent.csv"}), kNotFound, "/absent.csv");
  EXPECT_ERROR(Dataset::Open({test::TempDir().path()}), kInvalidArgument, "folder");
}

TEST(Table, FlagsSettleWhatIsAmbiguous) {
  const std::string marks = "a;y\n1.234;1\n950;0\n";
  EXPECT_EQ(Must(ParseTable(marks, {.decimal = ","})).schema().columns[0].mean, 1092);
  EXPECT_EQ(Must(ParseTable("id,2019,y\n1,5,1\n2,6,0\n", {.header = true})).rows(), 2);
  const ReadOptions options = {.positive = ">50K", .categorical = {"AGE"}, .ignore = {"2"}};
  EXPECT_EQ(Must(ParseTable(Edited({{"41", "about 41"}}), options)).schema().Describe(),
            "0 numeric and 2 categorical columns, 1 left out");
  const std::string three = "a,y\n1,cat\n2,dog\n3,eel\n";
  EXPECT_EQ(Must(ParseTable(three, {.positive = "cat", .negatives = {"dog", "eel"}})).rows(), 3);
  EXPECT_ERROR(ParseTable(three, {.positive = "cat", .negatives = {"dog"}}), kInvalidArgument,
               "t.csv:4:");
}

TEST(Table, DatesAreNumbersHoweverTheyAreWritten) {
  const auto table = [](const char* first, const char* second) {
    return Cat("day,y\n", first, ",1\n", second, ",0\n");
  };
  const Schema serial = Must(ParseTable(table("45322", "45323"), {})).schema();
  for (const std::string& text :
       {table("2024-01-31", "2024-02-01"), table("31/01/2024", "01/02/2024"),
        table("1/31/2024", "2/1/2024"), table("31 Jan 2024", "1 Feb 2024"),
        table("2024-01-31T01:00:00+01:00", "2024-02-01T00:00:00Z")}) {
    EXPECT_TRUE(Must(ParseTable(text, {})).schema() == serial) << text;
  }
  const std::string unclear = table("01/02/2024", "03/02/2024");
  EXPECT_ERROR(ParseTable(unclear, {}), kInvalidArgument, "t.csv:2:", "--dates");
  EXPECT_EQ(Must(ParseTable(unclear, {.dates = DateOrder::kDayFirst})).schema().columns[0].mean,
            45324);
}

TEST(Table, FindsTheLabelByNameOrIndex) {
  const std::string text = "Clicked,color\nyes,red\nno,red\nyes,blue\n";
  for (const char* label : {"clicked", "0"}) {
    EXPECT_EQ(Must(ParseTable(text, {.label = label})).positive_rows(), 2);
  }
  EXPECT_ERROR(ParseTable(text, {.label = "click"}), kInvalidArgument, "Clicked, color");
  EXPECT_ERROR(ParseTable(text, {.label = "2"}), kInvalidArgument, "counts from 0");
}

TEST(Table, NamesTheColumnThatItTookAsTheLabel) {
  EXPECT_THAT(Must(ParseTable("1,a,0\n0,a,1\n", {})).Describe(), testing::HasSubstr("in column 2"));
  for (const char* rows : {"1,x\n0,\n", "1,x\n0,y\n", "1,x\n0,y\n1,z\n", "1,x\n0,x\n"}) {
    EXPECT_ERROR(ParseTable(Cat("label,advert\n", rows), {}), kInvalidArgument, "column \"advert\"",
                 "--label")
        << rows;
  }
}

TEST(Table, SeveralLabelsMayCountAsOne) {
  const std::string ratings = "film,stars\na,1\nb,2\nc,4\nd,5\ne,5.0\n";
  const Dataset dataset = Must(ParseTable(ratings, {.positive = "5, 4", .negatives = {"1", "2"}}));
  std::vector<float> labels;
  for (const Row& row : EpochRows(dataset)) labels.push_back(row.label);
  EXPECT_THAT(labels, testing::ElementsAre(0, 0, 1, 1, 1));
  EXPECT_EQ(dataset.positive_rows(), 3);
  EXPECT_TRUE(Must(Schema::FromJson(dataset.schema().ToJson())) == dataset.schema());
  EXPECT_EQ(Must(ParseTable(ratings, {.positive = "2,4,5"})).positive_rows(), 4);
  EXPECT_ERROR(ParseTable(ratings, {.positive = "4,5"}), kInvalidArgument,
               "t.csv:3:", "--negative");
  EXPECT_ERROR(ParseTable(ratings, {.positive = "1,2,4,5"}), kInvalidArgument, "both classes");
  EXPECT_ERROR(ParseTable(ratings, {.positive = "4,5", .negatives = {"1", "2", "4"}}),
               kInvalidArgument, "\"4\" is both");
  // With a decimal comma, "4,5" would be this value.
  EXPECT_ERROR(ParseTable(ratings + "f,4.5\n", {.positive = "4,5", .negatives = {"1", "2"}}),
               kInvalidArgument, "t.csv:7:", "\"4.5\"");
}

TEST(Table, OneLabelMayHoldAComma) {
  const std::string text = "a;y\n1;yes, twice\n2;yes\n3;yes\n";
  EXPECT_EQ(Must(ParseTable(text, {.positive = "yes, twice"})).positive_rows(), 1);
}

TEST(Table, ASparseFirstRowIsNotATitle) {
  EXPECT_EQ(Must(ParseTable("yes,,,\nno,1,2,3\nyes,4,5,6\n", {.label = "0"})).rows(), 3);
}

TEST(Table, LeavesOutTheRowNumbersOfPandas) {
  const Dataset dataset = Must(ParseTable(",0,1,2\n0,a,5,1\n1,b,6,0\n", {}));
  EXPECT_EQ(dataset.rows(), 2);
  EXPECT_EQ(dataset.schema().slots(), 2);
}

TEST(Table, ACommonValueLeavesBucketsForTheRest) {
  std::string text;
  for (int i = 0; i < 10'000; ++i) text += Cat(i % 10 == 0 ? i : 0, ",", i % 2, "\n");
  const std::vector<double> bounds = Must(ParseTable(text, {})).schema().columns[0].bounds;
  ASSERT_EQ(bounds.size(), 31);
  EXPECT_EQ(bounds[0], 0);
  EXPECT_NEAR(bounds[15], 5000, 300);
}

TEST(HeldOut, AnUnseenLabelIsAnError) {
  EXPECT_ERROR(ParseHeldOut(Edited({{"7.75,>50K", "7.75,1"}})), kInvalidArgument,
               "u.csv:5:", "never seen");
  EXPECT_ERROR(ParseHeldOut("39,Oslo,1,rich\n", Labels::kOptional), kInvalidArgument, "u.csv:1:");
}

TEST(HeldOut, MatchesColumnsByName) {
  const Row expected = EpochRows(Must(ParseTable(kTable)))[1];
  EXPECT_THAT(EpochRows(Must(ParseHeldOut("CLASS,pay,id,city,age\n>50K,-3.25,7,New York,50\n"))),
              testing::ElementsAre(expected));
  EXPECT_ERROR(ParseHeldOut("age,pay,class\n1,2,>50K\n"), kInvalidArgument, "u.csv", "\"city\"");
  EXPECT_ERROR(ParseHeldOut("1,Oslo,much,>50K\n"), kInvalidArgument, "u.csv:1:", "\"much\"");
}

TEST(HeldOut, MayLackLabelsOnlyWhenAllowed) {
  const Row expected = EpochRows(Must(ParseTable(kTable)))[4];
  for (const std::string& text : {std::string("age,city,pay\n41,Oslo,9.5\n"),
                                  std::string("41,Oslo,9.5\n"), kHeader + "41,Oslo,9.5,\n"}) {
    const Dataset dataset = Must(ParseHeldOut(text, Labels::kOptional));
    EXPECT_FALSE(dataset.has_labels());
    EXPECT_THAT(EpochRows(dataset), testing::ElementsAre(expected));
    EXPECT_ERROR(ParseHeldOut(text), kInvalidArgument, "u.csv", "missing");
  }
}

TEST(Schema, ReadsBackExactly) {
  const Schema schema = Must(ParseTable(kTable)).schema();
  const std::string json = schema.ToJson();
  EXPECT_TRUE(Must(Schema::FromJson(json)) == schema);
  EXPECT_ERROR(Schema::FromJson(json.substr(0, 50)), kDataLoss, "damaged");
  EXPECT_ERROR(Schema::FromJson(Edited({{"\"label\"", "\"number\""}}, json)), kDataLoss, "damaged");
  EXPECT_ERROR(Schema::FromJson(Edited({{"\"version\":1", "\"version\":2"}}, json)),
               kFailedPrecondition, "version 2");
}

TEST(Numbers, ReadAsSpreadsheetsShowThem) {
  for (const char* text : {"-1234.5", "-1,234.5", "−1 234.5", "(1,234.50)", "1234.5-", "-$1234.5",
                           "-1'234.5", "-123450%", "-1.2345E+03"}) {
    EXPECT_EQ(ParseNumber(text, '.'), -1234.5) << text;
  }
  EXPECT_EQ(ParseNumber("1.234,5 €", ','), 1234.5);
  for (const char* text : {"", "-", "1,23", "0,123", "1.2.3", "2024-01-31", "0x10", "--1", "1e999",
                           "11th", "()", "1 2"}) {
    EXPECT_EQ(ParseNumber(text, '.'), std::nullopt) << text;
  }
}

const std::string kSparse = "+1 1:0.5 3:1\n-1 2:4\n-1\n+1 1:-2 2:8 3:1\n";

TEST(Libsvm, FewIndicesAreAlsoDense) {
  const Dataset dataset = Must(Dataset::Parse("s", kSparse));
  const std::vector<Row> rows = EpochRows(dataset);
  EXPECT_EQ(dataset.positive_rows(), 2);
  EXPECT_FLOAT_EQ(rows[3].dense[2], (8 - 3) / std::sqrt(11.0));
  EXPECT_FLOAT_EQ(rows[2].dense[2], (0 - 3) / std::sqrt(11.0));
  EXPECT_THAT(rows[2].ids, testing::IsEmpty());
  EXPECT_EQ(rows[0].ids[1], rows[3].ids[2]);
}

TEST(Libsvm, ManyIndicesAreSparseAlone) {
  const Dataset dataset = Must(Dataset::Parse("s", "1 9000000000:1\n0 9000000000:0.1\n"));
  const std::vector<Row> rows = EpochRows(dataset);
  EXPECT_EQ(dataset.schema().dense_width(), 1);
  EXPECT_THAT(rows[1].ids, testing::ElementsAre(rows[0].ids[0], testing::Ne(rows[0].ids[0])));
}

TEST(Libsvm, OtherSpellingsGiveTheCleanResult) {
  const char* text =
      "# note\r\n1.0\tqid:4 3:1  1:5e-1 # why\r\n\r\n-1 1:0 2:4 \r\n-1\n1 1:-2 2:8 3:1";
  EXPECT_EQ(EpochRows(Must(Dataset::Parse("s", text))),
            EpochRows(Must(Dataset::Parse("s", kSparse))));
}

TEST(Libsvm, ErrorsNameTheLine) {
  for (const char* bad : {"1 2:x", "1 2", "1 -2:1", "1 2:", "1 2:1 2:3", "2:1", "0 2:1"}) {
    EXPECT_ERROR(Dataset::Parse("s", kSparse + bad), kInvalidArgument, "s:5:") << bad;
  }
}

TEST(Libsvm, RowWeightsAreRefusedAsWhatTheyAre) {
  for (const char* text :
       {"0:0.5 1:2\n1:2 3:1\n", "1:0.5 1:2\n0:2 3:1\n", "-1:0.5 1:2\n+1:2 3:1\n"}) {
    EXPECT_ERROR(Dataset::Parse("s", text), kInvalidArgument, "s:1:", "LABEL:WEIGHT") << text;
  }
}

TEST(Libsvm, AHeldOutFileMayHaveNewIndicesAndNoLabels) {
  const Schema schema = Must(Dataset::Parse("s", kSparse)).schema();
  const Dataset dataset = Must(Dataset::ParseLike(schema, "u", "2:4 77:1", {}, Labels::kOptional));
  EXPECT_FALSE(dataset.has_labels());
  EXPECT_EQ(EpochRows(dataset)[0].ids.size(), 2);
  EXPECT_ERROR(Dataset::ParseLike(schema, "u", "2:4"), kInvalidArgument, "u:1:", "label");
  EXPECT_ERROR(Dataset::ParseLike(schema, "u", "0 2:4"), kInvalidArgument, "u:1:", "never seen");
}

TEST(Damage, AFileThatOpensReadsToItsEnd) {
  const std::string bytes = std::string(",;\t \"\r\n:#.-1e\xC3") + '\0';
  std::mt19937 random(1);
  int opened = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string text = trial % 2 == 0 ? kSparse : Edited({{">50K", "1"}, {"<=50K", "0"}});
    for (int i = 0; i < 2; ++i) text[random() % text.size()] = bytes[random() % bytes.size()];
    const absl::StatusOr<Dataset> dataset = Dataset::Parse("d", text);
    if (!dataset.ok()) continue;
    ++opened;
    ASSERT_EQ(EpochRows(*dataset).size(), dataset->rows()) << text;
    ASSERT_TRUE(Must(Schema::FromJson(dataset->schema().ToJson())) == dataset->schema()) << text;
  }
  EXPECT_GT(opened, 100);
}

}  // namespace
}  // namespace sluice::data
