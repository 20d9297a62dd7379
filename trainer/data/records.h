#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/data/text_file.h"

namespace sluice::data {

// The delimiter of LIBSVM files, which have no cells and no quotes, and have # comments.
inline constexpr char kNoDelimiter = '\0';

struct Position {
  uint64_t offset = 0;
  int64_t line = 1;
};

// One row's text without its line end. A quoted cell may make it span several lines.
struct Record {
  std::string_view text;
  Position at;
};

// Streams the records of part of a file. Lines end in LF, CRLF or CR. Those with nothing but
// spaces and delimiters are passed over.
class RecordReader {
 public:
  RecordReader(const TextFile& file, char delimiter, Position from, uint64_t to)
      : file_(file), delimiter_(delimiter), at_(from), to_(to) {}

  // Returns false at the end. The record's text lasts until the next call.
  absl::StatusOr<bool> Next(Record& record);

 private:
  absl::Status Refill();

  const TextFile& file_;
  const char delimiter_;
  // Where buffer_[used_] lies in the file.
  Position at_;
  const uint64_t to_;
  std::string buffer_;
  size_t used_ = 0;
};

// Cuts records into cells: trimmed, unquoted and in Unicode form NFKC. With a space as the
// delimiter, a run of spaces is one.
class CellSplitter {
 public:
  explicit CellSplitter(char delimiter) : delimiter_(delimiter) {}

  // Fails on text that is not UTF-8, which still gives all its cells.
  absl::Status Split(std::string_view record);
  // The cells are valid until the next Split, and no longer than the record's text.
  std::vector<std::string_view>& cells() { return cells_; }

 private:
  std::string_view Unquote(std::string_view cell);

  const char delimiter_;
  std::vector<std::string_view> cells_;
  std::deque<std::string> rewritten_;
};

std::string_view Trim(std::string_view text);

// `text` in form NFKC, or as it is if that is not UTF-8.
std::string Normalize(std::string_view text);

// Puts "FILE:LINE: " before the message of an error.
absl::Status AtLine(const absl::Status& status, const TextFile& file, int64_t line);

}  // namespace sluice::data
