#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/memory/memory_budget.h"
#include "proto/replication.pb.h"

namespace sluice {

// The calls that have changed a partition, until their clients have seen the answers. Every copy
// keeps them, so that a call that is sent again to a new primary applies once. Not thread-safe.
class AppliedCalls {
 public:
  using List = google::protobuf::RepeatedPtrField<v1::AppliedCall>;

  explicit AppliedCalls(MemoryBudget budget) : budget_(std::move(budget)) {}
  AppliedCalls(const AppliedCalls&) = delete;
  ~AppliedCalls() { budget_.RefundOverhead(bytes_); }

  // Adds to what is known of that call.
  void Add(const v1::AppliedCall& applied);
  // Returns whether the call was there.
  bool Remove(uint64_t client, uint64_t call);
  void RemoveClient(uint64_t client);

  // Null if the call has not applied.
  const v1::AppliedCall* Find(uint64_t client, uint64_t call) const;
  std::vector<uint64_t> CallsOf(uint64_t client) const;
  // All that have made a change and were not removed, even if none of their calls is left.
  std::vector<uint64_t> Clients() const;
  // A client with no call left is listed with call 0, which Add takes as such.
  void Export(List& list) const;

 private:
  void Count(int64_t bytes);

  const MemoryBudget budget_;
  uint64_t bytes_ = 0;
  std::map<uint64_t, std::map<uint64_t, v1::AppliedCall>> by_client_;
};

}  // namespace sluice
