#include "core/trace.h"

#include <atomic>
#include <iterator>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/text.h"

namespace sluice {
namespace {

// Bytes that are not UTF-8 are read as Latin-1, so that the file stays valid JSON.
std::string TraceString(std::string_view text) {
  const bool utf8 = IsUtf8(text);
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<uint8_t>(c);
    if (byte < 0x20 || c == '"' || c == '\\' || (byte >= 0x80 && !utf8)) {
      absl::StrAppend(&out, "\\u", absl::Hex(byte, absl::kZeroPad4));
    } else {
      out += c;
    }
  }
  return out + '"';
}

// A double cannot hold the nanoseconds of a date.
std::string TraceMicros(int64_t nanos) {
  nanos = std::max<int64_t>(nanos, 0);
  return absl::StrCat(nanos / 1000, ".", absl::Dec(nanos % 1000, absl::kZeroPad3));
}

std::string TraceLabel(const char* kind, size_t pid, size_t tid, std::string_view name) {
  return absl::StrCat(R"({"ph":"M","name":")", kind, R"(","pid":)", pid, R"(,"tid":)", tid,
                      R"(,"args":{"name":)", TraceString(name), "}}");
}

const std::string& ThreadTrack() {
  static std::atomic<int> threads = 0;
  thread_local const std::string track = absl::StrCat("thread ", threads++);
  return track;
}

}  // namespace

std::string ToChromeJson(const std::vector<ProcessTrace>& processes) {
  std::string out = R"({"traceEvents":[)";
  size_t pid = 0;
  size_t last_tid = processes.size();  // Perfetto wants thread ids apart from process ids.
  for (const ProcessTrace& trace : processes) {
    absl::StrAppend(&out, pid == 0 ? "\n" : ",\n");
    ++pid;
    absl::StrAppend(&out, TraceLabel("process_name", pid, pid, trace.process));
    std::map<std::string_view, size_t> tids;
    for (const TraceSpan& span : trace.spans) {
      const auto [tid, added] = tids.try_emplace(span.track, last_tid + 1);
      if (added)
        absl::StrAppend(&out, ",\n", TraceLabel("thread_name", pid, ++last_tid, span.track));
      absl::StrAppend(&out, ",\n", R"({"ph":"X","name":)", TraceString(span.name), R"(,"pid":)",
                      pid, R"(,"tid":)", tid->second, R"(,"ts":)",
                      TraceMicros(absl::ToUnixNanos(span.begin)), R"(,"dur":)",
                      TraceMicros(absl::ToInt64Nanoseconds(span.end - span.begin)), "}");
    }
  }
  return out + "\n]}\n";
}

void TraceRecorder::Add(TraceSpan span) {
  if (span.track.empty()) span.track = ThreadTrack();
  MutexLock lock(mutex_);
  spans_.push_back(std::move(span));
  if (spans_.size() > max_spans_) spans_.pop_front();
}

std::vector<TraceSpan> TraceRecorder::Take() {
  std::deque<TraceSpan> taken;
  {
    MutexLock lock(mutex_);
    taken.swap(spans_);
  }
  return {std::make_move_iterator(taken.begin()), std::make_move_iterator(taken.end())};
}

ScopedSpan::ScopedSpan(TraceRecorder* recorder, std::string_view name)
    : recorder_(recorder), name_(name) {
  if (recorder_ != nullptr) begin_ = absl::Now();
}

ScopedSpan::~ScopedSpan() {
  if (recorder_ != nullptr) recorder_->Add({std::string(name_), "", begin_, absl::Now()});
}

}  // namespace sluice
