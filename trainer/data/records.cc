#include "trainer/data/records.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>

#include "core/status.h"
#include "core/text.h"

namespace sluice::data {
namespace {

constexpr size_t kReadBytes = 256 << 10;
constexpr size_t kMaxRecordBytes = 16 << 20;
constexpr size_t kNowhere = std::string_view::npos;

// Includes NUL and Ctrl-Z, which old exports pad with.
bool IsBlank(char c) { return static_cast<unsigned char>(c) <= ' '; }
bool IsLineEnd(char c) { return c == '\n' || c == '\r'; }

bool IsAscii(std::string_view text) {
  char all = 0;
  for (const char c : text) all |= c;
  return (all & 0x80) == 0;
}

size_t SkipSpaces(std::string_view text, size_t at, char delimiter) {
  while (at < text.size() && (text[at] == ' ' || text[at] == '\t') && text[at] != delimiter) ++at;
  return at;
}

bool StartsCell(std::string_view text, size_t at, char delimiter) {
  for (; at > 0 && text[at - 1] != delimiter; --at) {
    if (text[at - 1] != ' ' && text[at - 1] != '\t') return false;
  }
  return true;
}

size_t ClosingQuote(std::string_view text, size_t opening) {
  size_t at = text.find('"', opening + 1);
  while (at != kNowhere && text.substr(at).starts_with("\"\"")) at = text.find('"', at + 2);
  return at;
}

int64_t CountLineEnds(std::string_view text) {
  int64_t count = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    count += IsLineEnd(text[i]) && !text.substr(i).starts_with("\r\n");
  }
  return count;
}

struct RecordExtent {
  size_t size = 0;
  int64_t inner_lines = 0;
  // A quote is never closed, or closes lines later in the middle of a cell.
  bool open_quote = false;
};

RecordExtent MeasureRecord(std::string_view text, char delimiter) {
  RecordExtent extent;
  size_t at = 0;
  for (; at < text.size(); ++at) {
    if (static_cast<unsigned char>(text[at]) > '"') continue;
    if (IsLineEnd(text[at])) break;
    if (text[at] != '"' || delimiter == kNoDelimiter || !StartsCell(text, at, delimiter)) continue;
    const size_t closing = ClosingQuote(text, at);
    if (closing == kNowhere) return {text.size(), 0, true};
    const int64_t lines = CountLineEnds(text.substr(at, closing - at));
    const size_t next = SkipSpaces(text, closing + 1, delimiter);
    if (lines > 0 && next < text.size() && text[next] != delimiter && !IsLineEnd(text[next])) {
      return {closing, 0, true};
    }
    extent.inner_lines += lines;
    at = closing;
  }
  extent.size = at;
  return extent;
}

bool HoldsNothing(std::string_view text, char delimiter) {
  for (size_t i = 0; i < text.size(); ++i) {
    if (IsBlank(text[i]) || text[i] == delimiter || text[i] == '"') continue;
    // A code fence comes along when a table is copied from Markdown.
    return (delimiter == kNoDelimiter && text[i] == '#') ||
           (text.starts_with("```") && text.find(delimiter) == kNowhere);
  }
  return true;
}

}  // namespace

absl::StatusOr<bool> RecordReader::Next(Record& record) {
  while (at_.offset < to_) {
    const std::string_view rest = std::string_view{buffer_}.substr(used_);
    const RecordExtent extent = MeasureRecord(rest, delimiter_);
    // The byte after a line end is needed too, to tell CR from CRLF.
    const bool more = extent.size + 2 > rest.size() && at_.offset + rest.size() < to_;
    if (more && rest.size() <= kMaxRecordBytes) {
      RETURN_IF_ERROR(Refill());
      continue;
    }
    if (extent.open_quote) {
      return AtLine(InvalidArgument("a quote opens a cell but is not closed"), file_, at_.line);
    }
    if (more) {
      return AtLine(InvalidArgument("the row is longer than ", FormatBytes(kMaxRecordBytes)), file_,
                    at_.line);
    }
    record = {rest.substr(0, extent.size), at_};
    const size_t ending = rest.substr(extent.size).starts_with("\r\n") ? 2 : 1;
    const size_t taken = std::min(extent.size + ending, rest.size());
    used_ += taken;
    at_ = {at_.offset + taken, at_.line + extent.inner_lines + 1};
    if (!HoldsNothing(record.text, delimiter_)) return true;
  }
  return false;
}

absl::Status RecordReader::Refill() {
  buffer_.erase(0, used_);
  used_ = 0;
  const uint64_t from = at_.offset + buffer_.size();
  // Doubling keeps the cost of a long record linear.
  const size_t wanted = std::max(kReadBytes, buffer_.size());
  return file_.Read(from, std::min<uint64_t>(wanted, to_ - from), buffer_);
}

absl::Status CellSplitter::Split(std::string_view record) {
  cells_.clear();
  if (!rewritten_.empty()) rewritten_.clear();
  if (delimiter_ == ' ') record = Trim(record);
  for (size_t at = 0; at <= record.size();) {
    at = SkipSpaces(record, at, delimiter_ == ' ' ? kNoDelimiter : delimiter_);
    const bool quoted = at < record.size() && record[at] == '"';
    size_t end = quoted ? std::min(ClosingQuote(record, at), record.size()) : at;
    while (end < record.size() && record[end] != delimiter_) ++end;
    const std::string_view cell = Trim(record.substr(at, end - at));
    cells_.push_back(quoted ? Unquote(cell) : cell);
    at = end + 1;
  }
  if (IsAscii(record)) return absl::OkStatus();
  for (std::string_view& cell : cells_) {
    if (IsAscii(cell)) continue;
    if (!IsUtf8(cell)) {
      return InvalidArgument(Quote(cell), " is not UTF-8; pass --encoding, such as WINDOWS-1252");
    }
    cell = Trim(rewritten_.emplace_back(Normalize(cell)));
  }
  return absl::OkStatus();
}

std::string_view CellSplitter::Unquote(std::string_view cell) {
  // Text that only begins with a quotation stays as it is.
  if (ClosingQuote(cell, 0) != cell.size() - 1) return cell;
  cell = Trim(cell.substr(1, cell.size() - 2));
  if (cell.find_first_of("\"\r") == kNowhere) return cell;
  std::string& plain = rewritten_.emplace_back();
  for (size_t i = 0; i < cell.size(); ++i) {
    if (cell[i] == '"' || cell.substr(i).starts_with("\r\n")) ++i;
    plain += cell[i] == '\r' ? '\n' : cell[i];
  }
  return plain;
}

std::string_view Trim(std::string_view text) {
  while (!text.empty() && IsBlank(text.front())) text.remove_prefix(1);
  while (!text.empty() && IsBlank(text.back())) text.remove_suffix(1);
  return text;
}

std::string Normalize(std::string_view text) {
  if (IsAscii(text)) return std::string(text);
  constexpr auto kForm = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE |
                                                        UTF8PROC_COMPAT | UTF8PROC_IGNORE);
  utf8proc_uint8_t* mapped = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                   static_cast<utf8proc_ssize_t>(text.size()), &mapped, kForm);
  std::string result(size < 0 ? text : std::string_view(reinterpret_cast<char*>(mapped), size));
  std::free(mapped);
  return result;
}

absl::Status AtLine(const absl::Status& status, const TextFile& file, int64_t line) {
  return Annotate(status, file.name(), ":", line);
}

}  // namespace sluice::data
