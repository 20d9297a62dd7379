#include "transport/link.h"

#include <algorithm>
#include <utility>

#include "core/status.h"

namespace sluice {

Link::Link(Options options, std::shared_ptr<Handler> handler)
    : chunk_bytes_(options.chunk_bytes),
      parse_(std::move(options.parse)),
      sender_(options.chunk_bytes, options.fits_chunks, options.seal, std::move(options.on_backlog),
              [this](uint64_t message, const absl::Status& why) {
                if (const auto current = this->handler()) current->OnSendFailed(message, why);
              }),
      receiver_(options.chunk_bytes, options.max_unfinished),
      handler_(std::move(handler)) {}

void Link::Start(std::shared_ptr<Lane> lane) {
  FrameListener& frames = *this;
  const auto control = std::make_shared<ControlLane>(std::move(lane), chunk_bytes_, frames);
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr) return control->Close();
    control_ = control.get();
    control_lane_ = control;
    control->Start(AsListener());
    sender_.SetControlLane(control);
  }
  sender_.SendNext(*control);
}

void Link::AddChannel(const std::shared_ptr<Channel>& channel) {
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr || channels_.size() == kMaxChannels) return channel->Close();
    channels_.push_back(channel);
    channel->Start(AsListener());
    sender_.AddChannel(channel);
  }
  sender_.SendNext(*channel);
}

void Link::Send(v1::Frame frame) {
  Enqueue(frame).IgnoreError();
  Flush();
}

std::vector<std::string_view> Link::ChannelKinds() {
  MutexLock lock(mutex_);
  std::vector<std::string_view> kinds(channels_.size());
  std::ranges::transform(channels_, kinds.begin(), &Channel::kind);
  return kinds;
}

void Link::Close(const absl::Status& why) {
  std::shared_ptr<Handler> handler;
  std::vector<std::shared_ptr<Channel>> channels;
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr) return;
    handler.swap(handler_);
    channels.swap(channels_);
    if (control_lane_ != nullptr) channels.insert(channels.begin(), std::move(control_lane_));
    sender_.Close();
  }
  for (const std::shared_ptr<Channel>& channel : channels) channel->Close();
  receiver_.Close();
  handler->OnClosed(why);
}

void Link::OnChunk(const std::shared_ptr<Channel>& channel, const Chunk& chunk) {
  const absl::Status status =
      receiver_.OnChunk(channel, chunk, /*may_overtake=*/channel.get() != control_);
  if (!status.ok()) Close(status);
}

void Link::OnChunkReceived(Channel& channel, const Chunk& chunk, const absl::Status& status) {
  receiver_.OnChunkReceived(channel, chunk, status);
}

absl::Status Link::OnFrame(ControlLane& lane, ParsedFrame& parsed) {
  v1::Frame& frame = parsed.frame;
  if (frame.abandon() != 0) receiver_.OnAbandon(frame.abandon());
  if (frame.seal() != 0) receiver_.OnSeal(lane, frame.seal());
  if (frame.chunk_of() != 0) return absl::OkStatus();

  const std::shared_ptr<Handler> current = handler();
  if (current == nullptr) return Cancelled("the link is closed");
  const uint64_t message = frame.message();
  const uint64_t chunk_bytes = frame.chunk_bytes();
  const bool awaits_seal = frame.await_seal();
  const std::shared_ptr<ReceiveBuffer> buffer = current->OnFrame(frame);
  if (message != 0) return receiver_.Begin(message, chunk_bytes, awaits_seal, buffer);
  if (buffer != nullptr && buffer->size() == parsed.data.remaining()) {
    buffer->Finish(buffer->Fill(0, parsed.data));
  } else if (buffer != nullptr) {
    buffer->Finish(InvalidArgument("the values need ", buffer->size(),
                                   " bytes but the payload has ", parsed.data.remaining()));
  }
  current->AfterFrame(frame);
  return absl::OkStatus();
}

std::shared_ptr<Channel::Listener> Link::AsListener() {
  return {shared_from_this(), static_cast<Channel::Listener*>(this)};
}

std::shared_ptr<Link::Handler> Link::handler() {
  MutexLock lock(mutex_);
  return handler_;
}

}  // namespace sluice
