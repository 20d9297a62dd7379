#include "client/store/write_order.h"

#include <utility>

#include "core/hash.h"
#include "core/path.h"

namespace sluice {

uint64_t WriteOrder::KeyOf(std::string_view path) { return HashBytes(LeafOf(path)); }

void WriteOrder::Run(const OperationPtr& operation, std::vector<uint64_t> keys, bool writes,
                     Fence fence, Sequencer::Task task) {
  const auto ticket = std::make_shared<Ticket>(
      Ticket{operation, std::move(keys), std::move(fence), std::move(task)});
  bool first = false;
  {
    MutexLock lock(mutex_);
    for (const uint64_t key : ticket->keys) {
      const auto found = last_write_.find(key);
      if (found != last_write_.end() && found->second != ticket) {
        std::vector<TicketPtr>& behind = found->second->behind;
        if (behind.empty() || behind.back() != ticket) {
          behind.push_back(ticket);
          ++ticket->ahead;
        }
      }
      if (writes) last_write_[key] = ticket;
    }
    if (writes) writes_.insert(operation);
    first = ticket->ahead == 0;
  }
  if (writes) operation->AtEnd([this, ticket](const absl::Status&) { End(ticket); });
  if (first) Start(*ticket, false);
}

void WriteOrder::AwaitWrites() {
  std::set<OperationPtr> writes;
  {
    MutexLock lock(mutex_);
    writes = writes_;
  }
  for (const OperationPtr& write : writes) Pending(write).Wait().IgnoreError();
}

void WriteOrder::End(const TicketPtr& write) {
  std::vector<TicketPtr> ready;
  {
    MutexLock lock(mutex_);
    writes_.erase(write->operation);
    write->ended = true;
    std::vector<TicketPtr> leaving;
    if (write->ahead == 0) leaving.push_back(write);
    for (size_t i = 0; i < leaving.size(); ++i) {
      const TicketPtr gone = leaving[i];
      for (const uint64_t key : gone->keys) {
        const auto found = last_write_.find(key);
        if (found != last_write_.end() && found->second == gone) last_write_.erase(found);
      }
      for (const TicketPtr& next : std::exchange(gone->behind, {})) {
        if (--next->ahead == 0) (next->ended ? leaving : ready).push_back(next);
      }
    }
  }
  for (const TicketPtr& ticket : ready) Start(*ticket, true);
}

void WriteOrder::Start(Ticket& ticket, bool defer) {
  sequencer_.Run(ticket.operation, std::move(ticket.fence), defer,
                 std::exchange(ticket.task, nullptr));
}

}  // namespace sluice
