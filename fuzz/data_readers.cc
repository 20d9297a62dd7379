// The text that a trainer reads: CSV and LIBSVM files, a model's schema, and the job's variables
// with their endpoints. The first byte chooses among them. A data file that opens must give all its
// rows, with finite features.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/endpoint.h"
#include "fuzz/harness.h"
#include "sluice/job.h"
#include "trainer/data/batch_reader.h"
#include "trainer/data/dataset.h"

namespace sluice::fuzz {
namespace {

using data::Dataset;

enum Reader : char { kTrainAndTest, kSchemaAndTest, kJobVariables, kReaders };

// Stands between the two files of an input. The second is both a test file and more training data.
constexpr std::string_view kNextFile = "\f\f";

template <typename T, size_t kCount>
T Pick(std::string_view& input, const std::array<T, kCount>& choices) {
  return choices[TakeByte(input) % kCount];
}

constexpr size_t kOptionBytes = 11;

// Zero bytes give the defaults.
data::ReadOptions TakeOptions(std::string_view& input) {
  using data::DateOrder;
  using data::Format;
  const std::array<std::vector<std::string>, 4> columns = {{{}, {"0"}, {"a"}, {"1", "b"}}};
  return {.format = Pick(input, std::array{Format::kAuto, Format::kCsv, Format::kLibsvm}),
          .label = Pick(input, std::array{"", "0", "y", "7"}),
          .positive = Pick(input, std::array{"", "1", "yes", "b", "1,b"}),
          .negatives = Pick(input, columns),
          .categorical = Pick(input, columns),
          .ignore = Pick(input, columns),
          .header = Pick(input, std::array<std::optional<bool>, 3>{std::nullopt, true, false}),
          .delimiter = Pick(input, std::array{"", ",", ";", "tab", "space"}),
          .decimal = Pick(input, std::array{"", ".", ","}),
          .dates = Pick(input,
                        std::array{DateOrder::kAuto, DateOrder::kDayFirst, DateOrder::kMonthFirst}),
          .encoding = Pick(input, std::array{"UTF-8", "UTF-8", "UTF-8", "UTF-16LE", "LATIN1"})};
}

void ReadEveryRow(const Dataset& dataset) {
  Require(!dataset.Describe().empty(), "a dataset describes itself");
  data::BatchReader reader = Must(data::BatchReader::Create(dataset, {.batch = 16}));
  int64_t rows = 0;
  for (int64_t step = 0; step < reader.steps_per_epoch(); ++step) {
    const data::Batch batch = Must(reader.Read(0, step));
    const std::span<float> dense = batch.dense.span<float>();
    Require(std::all_of(dense.begin(), dense.end(), [](float x) { return std::isfinite(x); }),
            "features are finite");
    rows += batch.rows;
  }
  Require(rows == dataset.rows(), "an epoch has every row");
}

void ReadTestFile(const data::Schema& schema, std::string_view text,
                  const data::ReadOptions& options) {
  for (const data::Labels labels : {data::Labels::kRequired, data::Labels::kOptional}) {
    const auto test = Dataset::ParseLike(schema, "test", std::string(text), options, labels);
    if (test.ok()) return ReadEveryRow(*test);
  }
}

void ReadDataFiles(std::string_view input) {
  const data::ReadOptions options = TakeOptions(input);
  const std::string first(TakeUntil(input, kNextFile));
  const auto both = Dataset::ParseAll({{"first", first}, {"second", std::string(input)}}, options);
  if (both.ok()) ReadEveryRow(*both);
  const auto train = Dataset::Parse("train", first, options);
  if (!train.ok()) return;
  ReadEveryRow(*train);
  const data::Schema& schema = train->schema();
  Require(Must(data::Schema::FromJson(schema.ToJson())) == schema, "the schema reads back");
  ReadTestFile(schema, input, options);
}

void ReadSchemaAndTestFile(std::string_view input) {
  const absl::StatusOr<data::Schema> schema = data::Schema::FromJson(TakeUntil(input, kNextFile));
  if (schema.ok()) ReadTestFile(*schema, input, {});
}

// Lines of NAME=VALUE.
void ReadJobVariables(std::string_view input) {
  std::map<std::string, std::string> variables;
  while (!input.empty()) {
    std::string_view line = TakeUntil(input, "\n");
    const std::string name(TakeUntil(line, "="));
    variables[name] = line;
  }
  const absl::StatusOr<Job> job = FindJob({.environment = variables});
  if (!job.ok()) return;
  Require(job->rank >= 0 && job->rank < job->world, "the rank is within the world");
  for (const std::string& server : job->servers) {
    const HostPort parsed = Must(ParseHostPort(server));
    Require(Must(ParseHostPort(parsed.ToString())).host == parsed.host, "an endpoint reads back");
  }
}

}  // namespace

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const std::string text : {
           "a,b,y\n1.5,x,1\n-2e3,\"z,\"\"\n\",0\n?,x,1\n",
           "Title\r\n\r\na;b;y\r\n1,5;13/02/2024;yes\r\n1.234,5;01/03/2024 10:30;no\r\n",
           "\uFEFF2024-01-02T03:04:05Z\t50%\t$1,200\t-1\n2023-12-31\tNA\t(3)\t+1\n",
           "a b y\n1  \xEF\xBC\x91 true\n2 nan false\n",
           "# note\n+1 1:0.5 3:2 # more\n-1 qid:2 2:1e-3\n",
           "1 70000:1 900000:1\n0 5:1\n0\n",
       }) {
    seeds.push_back(
        Cat(char{kTrainAndTest}, std::string(kOptionBytes, '\0'), text, kNextFile, text));
    const absl::StatusOr<Dataset> dataset = Dataset::Parse("seed", text);
    if (!dataset.ok()) continue;
    seeds.push_back(Cat(char{kSchemaAndTest}, dataset->schema().ToJson(), kNextFile, text));
  }
  for (const char* text : {
           "SLUICE_RANK=1\nSLUICE_WORLD=2\nSLUICE_SERVERS=a:1,[::1]:2\nSLUICE_COORDINATOR=a:3\n"
           "SLUICE_RESTART=1\nSLUICE_JOB_ID=j",
           "PADDLE_TRAINER_ENDPOINTS=a:1,b:2\nPADDLE_CURRENT_ENDPOINT=b:2\nPADDLE_TRAINER_ID=1\n"
           "PADDLE_TRAINERS_NUM=2\nFLAGS_selected_gpus=1",
           "RANK=0\nWORLD_SIZE=2\nLOCAL_RANK=0\nMASTER_ADDR=a\nMASTER_PORT=65535\nSLUICE_RANK=0",
           "SLURM_PROCID=1\nSLURM_STEP_NUM_TASKS=2\nSLURM_LOCALID=1\nJOB_COMPLETION_INDEX=1",
       }) {
    seeds.push_back(Cat(char{kJobVariables}, text));
  }
  return seeds;
}

void TestOne(std::string_view input) {
  constexpr std::array kParsers = {ReadDataFiles, ReadSchemaAndTestFile, ReadJobVariables};
  const size_t reader = TakeByte(input) % kReaders;
  kParsers[reader](input);
}

}  // namespace sluice::fuzz
