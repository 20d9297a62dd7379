#include "core/trace.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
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

// Perfetto reads microseconds as a double, multiplies that by 1000 and drops the fraction. If that
// moves a time by one nanosecond, spans that touch overlap, and it discards one of them. So times
// count from the start of the trace, in eighths of a microsecond, which a double holds exactly.
int64_t TraceNanos(absl::Time when, absl::Time start) {
  constexpr int64_t kEighth = 125;
  return absl::ToInt64Nanoseconds(when - start) / kEighth * kEighth;
}

absl::Time TraceStart(const std::vector<ProcessTrace>& processes) {
  absl::Time start = absl::InfiniteFuture();
  for (const ProcessTrace& trace : processes) {
    for (const TraceSpan& span : trace.spans) start = std::min(start, span.begin);
  }
  return start;
}

std::string TraceMicros(int64_t nanos) {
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

// One line of the picture. Perfetto discards a span that overlaps another without nesting.
class TraceLine {
 public:
  explicit TraceLine(size_t tid) : tid_(tid) {}

  size_t tid() const { return tid_; }

  // Spans must come in the order of their beginnings.
  bool Place(const TraceSpan& span) {
    while (!open_.empty() && open_.back()->end <= span.begin) open_.pop_back();
    // Two calls of one kind may happen to nest, but neither is a part of the other.
    const bool fits = std::all_of(open_.begin(), open_.end(), [&](const TraceSpan* outer) {
      return span.end <= outer->end && span.name != outer->name;
    });
    if (fits) open_.push_back(&span);
    return fits;
  }

 private:
  size_t tid_;
  std::vector<const TraceSpan*> open_;
};

std::vector<const TraceSpan*> OutermostFirst(const std::vector<TraceSpan>& spans) {
  // Of two spans with the same times, the outer one was added last.
  std::vector<const TraceSpan*> sorted;
  sorted.reserve(spans.size());
  for (const TraceSpan& span : spans) sorted.push_back(&span);
  std::sort(sorted.begin(), sorted.end(), [](const TraceSpan* a, const TraceSpan* b) {
    return std::tie(a->track, a->begin, b->end, b) < std::tie(b->track, b->begin, a->end, a);
  });
  return sorted;
}

void AppendSpan(const TraceSpan& span, absl::Time start, size_t pid, size_t tid, std::string& out) {
  const int64_t begin = TraceNanos(span.begin, start);
  const int64_t end = TraceNanos(std::max(span.begin, span.end), start);
  absl::StrAppend(&out, ",\n", R"({"ph":"X","name":)", TraceString(span.name), R"(,"pid":)", pid,
                  R"(,"tid":)", tid, R"(,"ts":)", TraceMicros(begin), R"(,"dur":)",
                  TraceMicros(end - begin));
  if (!span.detail.empty()) {
    absl::StrAppend(&out, R"(,"args":{"detail":)", TraceString(span.detail), "}");
  }
  out += '}';
}

}  // namespace

absl::Time TraceTime(Clock::time_point when) {
  static const absl::Time origin = absl::FromChrono(std::chrono::system_clock::now()) -
                                   absl::FromChrono(Clock::now().time_since_epoch());
  return origin + absl::FromChrono(when.time_since_epoch());
}

std::string ToChromeJson(const std::vector<ProcessTrace>& processes) {
  std::string out = R"({"traceEvents":[)";
  const absl::Time start = TraceStart(processes);
  size_t pid = 0;
  size_t last_tid = processes.size();  // Perfetto wants thread ids apart from process ids.
  for (const ProcessTrace& trace : processes) {
    absl::StrAppend(&out, pid == 0 ? "\n" : ",\n");
    ++pid;
    absl::StrAppend(&out, TraceLabel("process_name", pid, pid, trace.process));
    std::map<std::string_view, std::vector<TraceLine>> tracks;
    for (const TraceSpan* span : OutermostFirst(trace.spans)) {
      std::vector<TraceLine>& lines = tracks[span->track];
      size_t line = 0;
      while (line < lines.size() && !lines[line].Place(*span)) ++line;
      if (line == lines.size()) {
        lines.emplace_back(++last_tid).Place(*span);
        const std::string name =
            line == 0 ? span->track : absl::StrCat(span->track, " (", line + 1, ")");
        absl::StrAppend(&out, ",\n", TraceLabel("thread_name", pid, last_tid, name));
      }
      AppendSpan(*span, start, pid, lines[line].tid(), out);
    }
  }
  out += "\n]";
  if (start != absl::InfiniteFuture()) {
    absl::StrAppend(&out, R"(,"otherData":{"start":")",
                    absl::FormatTime(start, absl::UTCTimeZone()), R"("})");
  }
  out += "}\n";
  return out;
}

bool TraceRecorder::Lease(uint64_t owner, absl::Duration lease) {
  MutexLock lock(mutex_);
  if (owner != owner_) {
    if (leased()) return false;
    owner_ = owner;
    spans_.clear();
    dropped_ = 0;
  }
  leased_until_ = After(lease);
  return true;
}

void TraceRecorder::Release() {
  MutexLock lock(mutex_);
  leased_until_ = Deadline();
  spans_.clear();
}

bool TraceRecorder::StillLeased(Deadline until) const {
  if (Clock::now() < until) return true;
  leased_until_.compare_exchange_strong(until, Deadline());
  return false;
}

void TraceRecorder::Add(TraceSpan span) {
  if (span.track.empty()) span.track = ThreadTrack();
  MutexLock lock(mutex_);
  spans_.push_back(std::move(span));
  if (spans_.size() <= max_spans_) return;
  spans_.pop_front();
  ++dropped_;
}

void TraceRecorder::AddSince(Clock::time_point begin, std::string name, std::string track,
                             std::string detail) {
  Add({std::move(name), std::move(track), TraceTime(begin), TraceTime(), std::move(detail)});
}

std::vector<TraceSpan> TraceRecorder::Take() {
  std::deque<TraceSpan> taken;
  {
    MutexLock lock(mutex_);
    taken.swap(spans_);
  }
  return {std::make_move_iterator(taken.begin()), std::make_move_iterator(taken.end())};
}

ScopedSpan::ScopedSpan(TraceRecorder* recorder, std::string_view name, std::string_view track)
    : recorder_(recorder), name_(name), track_(track) {
  if (recorder_ != nullptr) begin_ = Clock::now();
}

ScopedSpan::~ScopedSpan() {
  if (recorder_ != nullptr) recorder_->AddSince(begin_, std::string(name_), std::string(track_));
}

}  // namespace sluice
