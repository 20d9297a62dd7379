#include "server/rpc/fluid_call.h"

#include <algorithm>
#include <vector>

#include "core/status.h"
#include "serde/slices.h"
#include "transport/frame.h"

namespace sluice {
namespace {

// The same bytes, in slices that keep them in `account` until gRPC drops the last one. The first
// slice of a reply is its own memory, and the others share a variable's.
grpc::ByteBuffer LendMessage(MemoryAccount& account, const grpc::ByteBuffer& message) {
  auto originals = std::make_shared<std::vector<grpc::Slice>>();
  if (message.Length() < kMinSliceBytes || !message.Dump(originals.get()).ok()) return message;
  const uint64_t own_bytes = originals->front().size();
  const std::shared_ptr<void> loan =
      account.Lend(originals, message.Length() - own_bytes, own_bytes);
  std::vector<grpc::Slice> slices;
  slices.reserve(originals->size());
  for (const grpc::Slice& slice : *originals) {
    slices.push_back(
        SliceOf({const_cast<uint8_t*>(slice.begin()), slice.size(), Place::Host(), loan}));
  }
  return {slices.data(), slices.size()};
}

}  // namespace

void ServeFluidCall(Engine& engine, FluidService& fluid, const std::string& method,
                    const std::shared_ptr<GrpcServerLane>& lane, Access access) {
  const bool read_only = access == Access::kRead;
  const bool reads = FluidService::OnlyReads(method);
  if (read_only && !reads) return lane->Finish(PermissionDenied("this token may only read"));
  // Fluid's trainers do not say who they are when they read, and do not repeat a call that broke.
  const bool yields = read_only || (reads && engine.options().trainers == 0);
  lane->Keep(lane->connection().account().NewEntry(/*protects=*/!yields));
  lane->ReadRequest([&engine, &fluid, method, lane, read_only, yields, began = Clock::now()] {
    grpc::ByteBuffer request;
    request.Swap(&lane->received());
    Telemetry::Requests& counts = engine.telemetry().requests(Telemetry::kFluidKind);
    counts.received_bytes += request.Length();
    auto entry = lane->connection().account().NewEntry();
    const MemoryBudget::Spending spending({.yields = yields});
    const absl::Status room =
        entry->Charge(request.Length(), read_only ? kOverdraftOfReaders : kOverdraftOfWriters);
    auto answer = [lane, &counts, began,
                   entry = std::move(entry)](const absl::StatusOr<grpc::ByteBuffer>& reply) {
      counts.Count(began, reply.ok(), reply.ok() ? reply->Length() : 0);
      if (!reply.ok()) return lane->Finish(reply.status());
      lane->Finish(LendMessage(lane->connection().account(), *reply));
    };
    if (!room.ok()) return answer(room);
    const absl::Duration left = absl::FromChrono(lane->context().deadline()) - absl::Now();
    const Deadline deadline = After(std::min(left, engine.options().step_timeout));
    fluid.Handle(method, request, {.read_only = read_only}, deadline, std::move(answer));
  });
}

}  // namespace sluice
