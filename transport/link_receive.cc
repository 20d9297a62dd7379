#include <utility>

#include "core/status.h"
#include "transport/event_loop.h"
#include "transport/link.h"

namespace sluice {

void Link::Read(const LanePtr& lane) {
  lane->lane->Read([self = shared_from_this(), lane](bool ok) {
    if (!ok) return self->Close(Unavailable("the connection broke"));
    self->last_heard_ = Clock::now();
    absl::StatusOr<ParsedFrame> parsed = ParseFrame(lane->lane->received());
    lane->lane->received().Clear();
    if (!parsed.ok()) return self->Close(parsed.status());
    self->Receive(lane, *std::move(parsed));
  });
}

void Link::Receive(const LanePtr& lane, ParsedFrame parsed) {
  const v1::Frame& frame = parsed.frame;
  if (frame.chunk_of() != 0) lane->lane->loop().NoteChunk(*lane->lane);
  if (frame.chunk_of() != 0 && !lane->first) {
    MutexLock lock(mutex_);
    if (handler_ == nullptr) return;
    if (frame.chunk_of() > last_received_) return parked_.push_back({lane, std::move(parsed)});
  }
  const bool moves_slots = frame.chunk_of() != 0 || frame.freed_slots() != 0;
  absl::Status status = ReceiveSignals(*lane, frame);
  if (status.ok() && frame.chunk_of() != 0) {
    status = ReceiveChunk(lane, parsed);
  } else if (status.ok() && lane->first) {
    status = ReceiveControl(parsed);
  }
  if (!status.ok()) return Close(status);
  if (moves_slots) Pump(lane);
  // gRPC answers a new read with a window update, in a packet of its own unless a write came first.
  lane->lane->loop().BeforeNextWait([self = shared_from_this(), lane] { self->Read(lane); });
}

absl::Status Link::ReceiveSignals(LaneState& lane, const v1::Frame& frame) {
  if (frame.freed_slots() == 0 && frame.seal() == 0 && frame.abandon() == 0) return {};
  bool sealed = false;
  decltype(incoming_)::node_type abandoned;
  {
    MutexLock lock(mutex_);
    if (!lane.window.Credit(frame.freed_slots(), Clock::now())) {
      return InvalidArgument("too many slots freed");
    }
    abandoned = incoming_.extract(frame.abandon());
    if (auto found = incoming_.find(frame.seal()); found != incoming_.end()) {
      sealed = std::exchange(found->second.awaits_seal, false);
    }
  }
  if (abandoned) abandoned.mapped().inbox->Finish(Cancelled("the sender gave up"));
  if (sealed) Advance(lane.lane->loop(), frame.seal(), absl::OkStatus());
  return absl::OkStatus();
}

absl::Status Link::ReceiveControl(ParsedFrame& parsed) {
  const std::shared_ptr<Handler> current = handler();
  if (current == nullptr) return Cancelled("the link is closed");
  const uint64_t number = parsed.frame.message();
  const bool awaits_seal = parsed.frame.await_seal();
  std::shared_ptr<Inbox> inbox = current->OnFrame(parsed.frame);
  if (number != 0) return BeginIncoming(number, awaits_seal, inbox);
  if (inbox == nullptr) return absl::OkStatus();
  if (inbox->size() != parsed.data.remaining()) {
    inbox->Finish(InvalidArgument("the values need ", inbox->size(), " bytes but the payload has ",
                                  parsed.data.remaining()));
  } else {
    inbox->Finish(inbox->Fill(
        [&](const Payload& payload) { return payload.Scatter(0, payload.size(), parsed.data); }));
  }
  return absl::OkStatus();
}

absl::Status Link::BeginIncoming(uint64_t number, bool awaits_seal,
                                 const std::shared_ptr<Inbox>& inbox) {
  std::vector<Parked> parked;
  absl::Status refusal;
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr) return Cancelled("the link is closed");
    if (number != last_received_ + 1) return InvalidArgument("messages are out of order");
    last_received_ = number;
    parked.swap(parked_);
    if (inbox != nullptr && inbox->size() == 0) {
      refusal = InvalidArgument("an empty payload cannot come in chunks");
    } else if (inbox != nullptr && incoming_.size() >= options_.max_unfinished) {
      refusal = ResourceExhausted("this client has ", incoming_.size(),
                                  " half-finished uploads, which is the limit");
    } else if (inbox != nullptr) {
      const uint64_t chunks = ChunkCount(inbox->size());
      incoming_[number] = {inbox, std::vector<bool>(chunks), chunks + awaits_seal, awaits_seal};
    }
  }
  if (!refusal.ok()) inbox->Finish(refusal);
  for (Parked& waiting : parked) Receive(waiting.lane, std::move(waiting.chunk));
  return absl::OkStatus();
}

absl::Status Link::ReceiveChunk(const LanePtr& lane, ParsedFrame& parsed) {
  const v1::Frame& frame = parsed.frame;
  const bool shared = frame.shared_bytes() != 0;
  if (shared && lane->segment == nullptr) return InvalidArgument("this lane shares no memory");
  const uint64_t size = shared ? frame.shared_bytes() : parsed.data.remaining();
  const uint64_t index = frame.chunk_index();

  std::shared_ptr<Inbox> inbox;  // Stays null for a message that was discarded or abandoned.
  {
    MutexLock lock(mutex_);
    if (auto found = incoming_.find(frame.chunk_of()); found != incoming_.end()) {
      std::vector<bool>& seen = found->second.seen;
      inbox = found->second.inbox;
      if (index >= seen.size() || seen[index] || size != ChunkSize(inbox->size(), index)) {
        return InvalidArgument("chunk ", index, " of ", size, " bytes does not fit its message");
      }
      seen[index] = true;
    }
  }
  absl::Status copied;
  if (inbox != nullptr) {
    if (shared && inbox->on_gpu()) lane->segment->PinOnce();
    copied = inbox->Fill([&](const Payload& payload) {
      const uint64_t offset = index * options_.chunk_bytes;
      return shared ? payload.Scatter(offset, lane->segment->ReceiveSlot(lane->slots_read, size))
                    : payload.Scatter(offset, size, parsed.data);
    });
  }
  if (shared) ++lane->slots_read;
  {
    MutexLock lock(mutex_);
    ++lane->slots_to_free;
  }
  if (inbox != nullptr) Advance(lane->lane->loop(), frame.chunk_of(), copied);
  return absl::OkStatus();
}

void Link::Advance(EventLoop& loop, uint64_t number, const absl::Status& status) {
  std::shared_ptr<Inbox> inbox;
  {
    MutexLock lock(mutex_);
    auto found = incoming_.find(number);
    if (found == incoming_.end() || (--found->second.missing > 0 && status.ok())) return;
    inbox = std::move(found->second.inbox);
    incoming_.erase(found);
  }
  loop.HandOver();
  inbox->Finish(status);
}

}  // namespace sluice
