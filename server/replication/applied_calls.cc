#include "server/replication/applied_calls.h"

#include "server/session/session_table.h"

namespace sluice {
namespace {

int64_t BytesOfApplied(const v1::AppliedCall& applied) {
  constexpr int64_t kBytesOfNode = 128;
  // A parsed message takes a few times its size on the wire.
  const size_t answer = sizeof(v1::Response) + 4 * applied.response().ByteSizeLong();
  return kBytesOfNode + static_cast<int64_t>(applied.has_response() ? answer : 0);
}

}  // namespace

void AppliedCalls::Count(int64_t bytes) {
  bytes_ += bytes;
  bytes > 0 ? budget_.AddOverhead(bytes) : budget_.RefundOverhead(-bytes);
}

void AppliedCalls::Add(const v1::AppliedCall& applied) {
  if (applied.client() == 0) return;
  auto& calls = by_client_[applied.client()];
  if (applied.call() == 0) return;
  const auto [known, added] = calls.try_emplace(applied.call());
  if (!added) Count(-BytesOfApplied(known->second));
  known->second.MergeFrom(applied);
  if (applied.has_response()) *known->second.mutable_response() = applied.response();
  Count(BytesOfApplied(known->second));
  // A call that its client gave up just before it applied is never forgotten by name.
  if (calls.size() > SessionTable::kMaxCallsPerClient)
    Remove(applied.client(), calls.begin()->first);
}

bool AppliedCalls::Remove(uint64_t client, uint64_t call) {
  const v1::AppliedCall* known = Find(client, call);
  if (known == nullptr) return false;
  Count(-BytesOfApplied(*known));
  by_client_[client].erase(call);
  return true;
}

void AppliedCalls::RemoveClient(uint64_t client) {
  for (const uint64_t call : CallsOf(client)) Remove(client, call);
  by_client_.erase(client);
}

const v1::AppliedCall* AppliedCalls::Find(uint64_t client, uint64_t call) const {
  const auto calls = by_client_.find(client);
  if (calls == by_client_.end()) return nullptr;
  const auto found = calls->second.find(call);
  return found != calls->second.end() ? &found->second : nullptr;
}

std::vector<uint64_t> AppliedCalls::CallsOf(uint64_t client) const {
  std::vector<uint64_t> numbers;
  const auto calls = by_client_.find(client);
  if (calls == by_client_.end()) return numbers;
  numbers.reserve(calls->second.size());
  for (const auto& [number, applied] : calls->second) numbers.push_back(number);
  return numbers;
}

std::vector<uint64_t> AppliedCalls::Clients() const {
  std::vector<uint64_t> clients;
  clients.reserve(by_client_.size());
  for (const auto& [client, calls] : by_client_) clients.push_back(client);
  return clients;
}

void AppliedCalls::Export(List& list) const {
  for (const auto& [client, calls] : by_client_) {
    if (calls.empty()) list.Add()->set_client(client);
    for (const auto& [number, applied] : calls) *list.Add() = applied;
  }
}

}  // namespace sluice
