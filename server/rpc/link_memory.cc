#include "server/rpc/link_memory.h"

#include <utility>

#include "core/status.h"
#include "server/server_options.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// A call's objects and callbacks, with its entries in the session table and the wait queue.
constexpr uint64_t kBytesOfCall = 2 * kKiB;
constexpr uint64_t kBytesOfBlob = 128;
// While all of a link's calls take less than this, a full server still takes them.
constexpr uint64_t kBytesOfFewCalls = kMiB;
// The same for pushes within a trainer's granted room.
constexpr uint64_t kBytesOfGrantedPushes = 16 * kMiB;

}  // namespace

LinkMemory::LinkMemory(const Engine& engine, const Caller& caller,
                       std::shared_ptr<MemoryAccount> account)
    : engine_(engine),
      caller_(caller),
      is_trainer_(IsTrainer(caller.rank, engine.options())),
      account_(std::move(account)),
      protection_(account_->NewEntry(/*protects=*/is_trainer_)) {}

absl::StatusOr<ParsedFrame> LinkMemory::Parse(const grpc::ByteBuffer& bytes) {
  reclaims_before_ = engine_.budget().reclaims();
  absl::StatusOr<ParsedFrame> parsed = ParseFrame(bytes, kShortHeadBytes);
  if (parsed.ok()) short_head_bytes_ = parsed->head_bytes;
  if (!absl::IsResourceExhausted(parsed.status())) return parsed;
  FrameOutline outline = OutlineFrame(bytes);
  // The message is held twice: beside the bytes that it is parsed from, and then beside its
  // command.
  long_head_ = Charge(outline.frame.request(), 2 * outline.parsed_bytes);
  if (!long_head_.refusal.ok()) return ParsedFrame{std::move(outline.frame)};
  long_head_.head = std::exchange(long_head_.entry, account_->NewEntry());
  // A remembered answer has a version, and perhaps a name, for each of the head's variables.
  long_head_.entry->Add(kBytesOfCall + outline.parsed_bytes / 8);
  return ParseFrame(bytes);
}

LinkMemory::Admission LinkMemory::Admit(const v1::Request& request) {
  if (long_head_.entry != nullptr) return std::exchange(long_head_, {});
  return Charge(request, kMostGrowth * short_head_bytes_);
}

LinkMemory::Admission LinkMemory::Charge(const v1::Request& request, uint64_t head_bytes) {
  const bool writes = !caller_.read_only && request.op_case() != v1::Request::OP_NOT_SET &&
                      TraitsOf(request).writes;
  const uint64_t bytes = kBytesOfCall + head_bytes;
  const uint64_t total = account_->overhead() + bytes;
  const bool few = total <= kBytesOfFewCalls;
  const bool promised =
      is_trainer_ &&
      (few || (total <= kBytesOfGrantedPushes && engine_.RoomFor(caller_, request) != nullptr));
  const uint64_t overdraft = caller_.read_only ? kOverdraftOfReaders : kOverdraftOfWriters;
  const MemoryBudget::Spending spending({.promised = promised, .yields = !writes && !is_trainer_});
  auto entry = account_->NewEntry(/*protects=*/writes);
  const absl::Status status = entry->Charge(bytes, few || promised ? overdraft : 0);
  if (status.ok()) return {std::move(entry)};
  entry = account_->NewEntry();
  entry->Add(kBytesOfCall);
  return {std::move(entry), Annotate(status, "to hold this call's names, dims and LoD")};
}

void LinkMemory::Lend(MemoryAccount& account, std::vector<Buffer>& blobs) {
  const uint64_t bytes = TotalBytes(blobs);
  // A smaller payload is copied into its frame.
  if (bytes < kMinSliceBytes) return;
  const std::shared_ptr<void> loan = account.Lend(std::make_shared<std::vector<Buffer>>(blobs),
                                                  bytes, blobs.size() * kBytesOfBlob);
  for (Buffer& blob : blobs) blob = {blob.data(), blob.size(), blob.place(), loan};
}

}  // namespace sluice
