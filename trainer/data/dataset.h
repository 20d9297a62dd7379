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
  // The label value that counts as 1. Not needed for 0/1, -1/+1, no/yes or false/true.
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

// A file whose every row has been checked, with an index of bounded size. It holds no rows.
// Immutable; copies share the file. Errors name the file, the line and the cause.
class Dataset {
 public:
  // Learns the schema from the file.
  static absl::StatusOr<Dataset> Open(const std::string& path, const ReadOptions& options = {});
  // Reads a test file by a training file's schema. A label that the schema lacks is an error.
  static absl::StatusOr<Dataset> OpenLike(const Schema& schema, const std::string& path,
                                          const ReadOptions& options = {},
                                          Labels labels = Labels::kRequired);

  // Does the same for a file's bytes in memory. `name` stands for the file in errors.
  static absl::StatusOr<Dataset> Parse(std::string name, std::string bytes,
                                       const ReadOptions& options = {});
  static absl::StatusOr<Dataset> ParseLike(const Schema& schema, std::string name,
                                           std::string bytes, const ReadOptions& options = {},
                                           Labels labels = Labels::kRequired);

  const std::string& name() const;
  const Schema& schema() const;
  int64_t rows() const;
  bool has_labels() const;
  int64_t positive_rows() const;
  // Returns a hash of the rows' text, in order.
  uint64_t hash() const;
  // One line for the user, with what was found from the file and which lines were skipped.
  std::string Describe() const;

 private:
  friend class BatchReader;

  explicit Dataset(std::shared_ptr<const DatasetState> state) : state_(std::move(state)) {}

  static absl::StatusOr<Dataset> Load(absl::StatusOr<TextFile> file, const Schema* schema,
                                      const ReadOptions& options, Labels labels);

  std::shared_ptr<const DatasetState> state_;
};

}  // namespace sluice::data
