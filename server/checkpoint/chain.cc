#include "server/checkpoint/chain.h"

#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Each costs a restore up to a thirtieth more time, however few rows it has.
constexpr size_t kMostBases = 8;
// A restore reads the rows that later files replace, so these may be a fifth of all at most.
constexpr uint64_t kRowsPerChange = 5;
// Of its bases, a file needs only the tables, but they stay whole on the disk.
constexpr uint64_t kDiskBytesPerRowByte = 2;

}  // namespace

void Chain::Begin(uint64_t job) {
  job_ = job;
  Break();
}

bool Chain::ShouldGrow(const Snapshot::Increment& next) const {
  uint64_t changes = next.changes;
  uint64_t bytes = 0;
  for (const Link& link : links_) {
    changes += link.changes;
    bytes += link.written.size;
  }
  return links_.size() <= kMostBases && changes * kRowsPerChange <= next.all_rows &&
         bytes <= kDiskBytesPerRowByte * next.all_rows && CheckLinks().ok();
}

absl::Status Chain::CheckLinks() const {
  for (const Link& link : links_) {
    if (folder_.ModifiedAt(link.name)) continue;
    return FailedPrecondition("it builds on ", folder_.PathOf(link.name),
                              ", which was removed meanwhile");
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Chain::Write(Snapshot snapshot, const FileName& name) {
  const Snapshot::Increment next = snapshot.MeasureIncrement();
  if (!ShouldGrow(next)) Break();
  v1::Preamble preamble;
  preamble.set_job(job_);
  for (const Link& link : links_) {
    v1::Preamble::Base& base = *preamble.add_bases();
    base.set_name(link.name.ToString());
    base.set_manifest_checksum(link.written.manifest_checksum);
  }
  Link link = {.name = name, .changes = links_.empty() ? 0 : next.changes};
  RETURN_IF_ERROR(folder_.Commit(name, [&](const File& file) {
    ASSIGN_OR_RETURN(link.written,
                     std::move(snapshot).Write(name.server, preamble, BufferedWriter(file)));
    return CheckLinks();
  }));
  links_.insert(links_.begin(), link);
  return link.written.size;
}

}  // namespace sluice::checkpoint
