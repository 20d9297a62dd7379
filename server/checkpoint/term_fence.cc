#include "server/checkpoint/term_fence.h"

#include <fcntl.h>

#include <fstream>

#include "core/file.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/file_name.h"

namespace sluice::checkpoint {
namespace {

constexpr char kTermTag[] = ".term";

}  // namespace

TermFence::TermFence(const std::string& folder, int partition, uint64_t instance)
    : path_(Cat(folder, '/', HiddenPrefix(partition), "term")), instance_(instance) {}

absl::Status TermFence::Raise(uint64_t term) {
  term_ = term;
  RETURN_IF_ERROR(Check());
  ASSIGN_OR_RETURN(const File partial, File::Open(path_ + tag(), O_WRONLY | O_CREAT | O_TRUNC));
  return partial.ReplaceAtomically(
      path_, [&](const File& file) { return file.Append(Cat(instance_, ' ', term, '\n')); });
}

absl::Status TermFence::Check() const {
  if (instance_ == 0 || NotedTerm() <= term_) return absl::OkStatus();
  return Unavailable("another server has taken over");
}

std::string TermFence::tag() const { return term_ == 0 ? "" : Cat(kTermTag, term_.load()); }

std::string TermFence::WithoutTag(const std::string& name) {
  return name.substr(0, name.rfind(kTermTag));
}

// A note of another instance is from an earlier job, or from before the partition began anew.
uint64_t TermFence::NotedTerm() const {
  uint64_t instance = 0;
  uint64_t term = 0;
  std::ifstream(path_) >> instance >> term;
  return instance == instance_ ? term : 0;
}

}  // namespace sluice::checkpoint
