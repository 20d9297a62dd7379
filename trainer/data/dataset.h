#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/schema.h"

namespace sluice::data {

enum class DateOrder { kAuto, kDayFirst, kMonthFirst };

// Each field has a trainer flag of the same name, which errors mention. What is unset is detected
// from the file. AddReadFlags in cmd/trainer/read_flags.h defines the flags.
struct ReadOptions {
  Format format = Format::kAuto;
  // A column's name, or its index from 0. By default the last column.
  std::string label;
  // The label value that counts as 1, or several with commas. Not needed for 0/1, -1/+1, no/yes or
  // false/true.
  std::string positive;
  // The values that count as 0. Needed only when there are several.
  std::vector<std::string> negatives;
  // Columns, by name or index, that are categories even if they hold numbers.
  std::vector<std::string> categorical;
  // Columns to leave out.
  std::vector<std::string> ignore;
  // Whether the first row holds column names.
  std::optional<bool> header;
  // One character, "tab" or "space".
  std::string delimiter;
  // The decimal mark, "." or ",".
  std::string decimal;
  // How to read 01/02/2024.
  DateOrder dates = DateOrder::kAuto;
  // For a file with no byte-order mark; any name that iconv knows.
  std::string encoding = "UTF-8";
};

enum class Labels { kRequired, kOptional };

class TextFile;
struct DatasetState;

// The rows of one or more files, in order. Every row has been checked, and the index is of bounded
// size. It holds no rows. Immutable; copies share the files. Errors name the file, the line and the
// cause.
class Dataset {
 public:
  struct Text {
    // Stands for the file in errors.
    std::string name;
    std::string bytes;
  };

  // Learns the schema from all the files. The first decides which columns there are.
  static absl::StatusOr<Dataset> Open(const std::vector<std::string>& paths,
                                      const ReadOptions& options = {});
  // Reads files by the schema of earlier training. A label that the schema lacks is an error.
  static absl::StatusOr<Dataset> OpenLike(const Schema& schema,
                                          const std::vector<std::string>& paths,
                                          const ReadOptions& options = {},
                                          Labels labels = Labels::kRequired);

  // These do the same for text in memory.
  static absl::StatusOr<Dataset> ParseAll(std::vector<Text> texts, const ReadOptions& options = {});
  static absl::StatusOr<Dataset> Parse(std::string name, std::string bytes,
                                       const ReadOptions& options = {});
  static absl::StatusOr<Dataset> ParseLike(const Schema& schema, std::string name,
                                           std::string bytes, const ReadOptions& options = {},
                                           Labels labels = Labels::kRequired);

  // After OpenLike: fails if --label, --positive, --negative, --categorical or --ignore asks for
  // something other than what the schema has fixed.
  absl::Status CheckFlagsFitSchema(const ReadOptions& options) const;

  const std::string& name() const;
  const Schema& schema() const;
  int64_t rows() const;
  bool has_labels() const;
  int64_t positive_rows() const;
  // Returns a hash of the rows' text, in order.
  uint64_t hash() const;
  // Tells the user what was found and which lines were skipped: in one line, and one more for each
  // of several files.
  std::string Describe() const;

 private:
  friend class BatchReader;

  explicit Dataset(std::shared_ptr<const DatasetState> state) : state_(std::move(state)) {}

  static absl::StatusOr<Dataset> Load(std::vector<TextFile> texts, const Schema* schema,
                                      const ReadOptions& options, Labels labels);

  std::shared_ptr<const DatasetState> state_;
};

}  // namespace sluice::data
