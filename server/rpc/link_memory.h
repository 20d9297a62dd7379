#pragma once

#include <memory>
#include <vector>

#include "server/engine.h"
#include "server/rpc/memory_account.h"
#include "transport/frame.h"

namespace sluice {

// Decides whether the server has room for the requests of one link, and keeps them and their
// answers in the link's account. The methods about requests are for the control lane's reader
// alone.
class LinkMemory {
 public:
  struct Admission {
    // Holds the call's memory, or for a refused call that of its refusal.
    std::shared_ptr<MemoryAccount::Entry> entry;
    absl::Status refusal;
    // If the head is long, this holds its memory instead, which is free once the call is answered.
    std::shared_ptr<MemoryAccount::Entry> head;
  };

  LinkMemory(const Engine& engine, const Caller& caller, std::shared_ptr<MemoryAccount> account);

  MemoryAccount& account() const { return *account_; }

  // As ParseFrame, but of a head for which there is no room it gives only the outline.
  absl::StatusOr<ParsedFrame> Parse(const grpc::ByteBuffer& bytes);
  // For the request in the frame that Parse has just given.
  Admission Admit(const v1::Request& request);
  // MemoryBudget::reclaims(), from before anything was charged for that frame.
  uint64_t reclaims_before() const { return reclaims_before_; }
  // That frame held no request.
  void Dismiss() { long_head_ = {}; }

  // Keeps the blobs of an answer in `account` until the last reference to any of them drops.
  static void Lend(MemoryAccount& account, std::vector<Buffer>& blobs);

 private:
  Admission Charge(const v1::Request& request, uint64_t head_bytes);

  const Engine& engine_;
  const Caller caller_;
  const bool is_trainer_;
  const std::shared_ptr<MemoryAccount> account_;
  // A trainer is never evicted while its link is open.
  const std::shared_ptr<MemoryAccount::Entry> protection_;

  // Of the newest frame. A long head is admitted before it is parsed, and a short one after.
  Admission long_head_;
  size_t short_head_bytes_ = 0;
  uint64_t reclaims_before_ = 0;
};

}  // namespace sluice
