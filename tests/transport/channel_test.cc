// What every data channel must do, alone and as part of a link.
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/socket.h>

#include <cstring>
#include <future>
#include <map>

#include "server/rpc/acceptor.h"
#include "server/rpc/listener.h"
#include "tests/support/testing.h"
#include "tests/transport/memory_channel.h"
#include "tests/transport/memory_network.h"
#include "transport/channel/handshake.h"
#include "transport/channel/shared_memory_channel.h"
#include "transport/grpc_settings.h"
#include "transport/link.h"

namespace sluice::test {
namespace {

constexpr size_t kChunk = kMinChunkBytes;

std::string Text(size_t size, uint64_t seed) {
  const LoDTensor bytes = Pattern(DType::kUInt8, {static_cast<int64_t>(size)}, seed);
  return {bytes.span<char>().begin(), bytes.span<char>().end()};
}

// `text` in blobs of unequal sizes, of which one is empty.
std::vector<Buffer> Blobs(const std::string& text) {
  const auto copy = std::make_shared<std::string>(text);
  const Buffer whole(copy->data(), copy->size(), Place::Host(), copy);
  const size_t third = text.size() / 3;
  return {whole.Slice(0, third), whole.Slice(third, 0), whole.Slice(third, text.size() - third)};
}

std::string Joined(const std::vector<Buffer>& blobs) {
  std::string text;
  for (const Buffer& blob : blobs) text.append(reinterpret_cast<char*>(blob.data()), blob.size());
  return text;
}

// Memory on a GPU that no machine has.
std::vector<Buffer> Unreadable(size_t size) {
  const auto bytes = std::make_shared<std::string>(size, '\0');
  return {Buffer(bytes->data(), size, Place::Cuda(4096), bytes)};
}

// A list that other threads add to.
template <typename T>
class Log {
 public:
  void Add(T item) {
    MutexLock lock(mutex_);
    items_.push_back(std::move(item));
    changed_.NotifyAll();
  }

  size_t size() {
    MutexLock lock(mutex_);
    return items_.size();
  }

  // Waits for that item.
  T operator[](size_t index) {
    const Deadline deadline = After(absl::Minutes(1));
    MutexLock lock(mutex_);
    while (items_.size() <= index && changed_.WaitUntil(mutex_, deadline)) {
    }
    return items_.at(index);
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  std::vector<T> items_ ABSL_GUARDED_BY(mutex_);
};

// Notes what a channel reports, and leaves Receive to the test.
struct ChannelLog final : Channel::Listener {
  void OnReady(Channel&) override {}
  void OnChunkSent(const Chunk& chunk) override { sent.Add(chunk); }
  void OnChunk(const std::shared_ptr<Channel>&, const Chunk& chunk) override { came.Add(chunk); }
  void OnChunkReceived(Channel&, const Chunk&, const absl::Status& status) override {
    received.Add(status);
  }
  void OnHeard() override { heard = true; }
  void OnBroken(const absl::Status& why) override { broken.Add(why); }

  Log<Chunk> sent;
  Log<Chunk> came;
  Log<absl::Status> received;
  Log<absl::Status> broken;
  std::atomic<bool> heard = false;
};

// Notes what a link reports. A message's head has its id as `call`, and its size as `timeout_ms`.
struct LinkLog final : Link::Handler {
  struct Message {
    uint64_t id = 0;
    absl::Status status;
    std::string payload;
  };

  static v1::Frame Head(uint64_t id, uint64_t size) {
    v1::Frame head;
    head.mutable_request()->set_call(id);
    head.mutable_request()->set_timeout_ms(size);
    return head;
  }

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    if (!frame.has_request()) return nullptr;
    const uint64_t id = frame.request().call();
    heads.Add(id);
    if (id == kUnwanted) return nullptr;
    return std::make_shared<ReceiveBuffer>(
        Blobs(std::string(frame.request().timeout_ms(), '?')),
        [this, id](const absl::StatusOr<std::vector<Buffer>>& blobs) {
          finished.Add({id, blobs.status(), blobs.ok() ? Joined(*blobs) : ""});
        });
  }
  void OnSendFailed(uint64_t message, const absl::Status&) override { unsent.Add(message); }
  void OnClosed(const absl::Status& why) override { closed.Add(why); }

  static constexpr uint64_t kUnwanted = 1000;

  Log<uint64_t> heads;
  Log<Message> finished;
  Log<uint64_t> unsent;
  Log<absl::Status> closed;
};

// A gRPC server on a free loopback port that hands over its lanes.
class SocketServer {
 public:
  explicit SocketServer(const MemoryRoute::Accept& accept)
      : listener_("sluice.v1.ParameterServer", {"Session"},
                  [accept](const std::string&, const auto& lane) { accept(lane); }) {
    grpc::ServerBuilder builder;
    ConfigureServer(builder);
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(&listener_);
    std::unique_ptr<grpc::ServerCompletionQueue> owned = builder.AddCompletionQueue();
    grpc::ServerCompletionQueue& completions = *owned;
    queue_ = std::make_unique<GrpcEventQueue>(std::move(owned));
    server_ = builder.BuildAndStart();
    loop_ = std::make_unique<EventLoop>(*queue_);
    listener_.Start(*loop_, completions);
    loop_->Grow(2);
  }
  ~SocketServer() { server_->Shutdown(std::chrono::system_clock::now()); }

  std::string address() const { return Cat("127.0.0.1:", port_); }

 private:
  Listener listener_;
  int port_ = 0;
  std::unique_ptr<EventQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<EventLoop> loop_;
};

// Opens channels through the real handshake, and links whose control lane a test can stall.
class ChannelRig : public ::testing::Test {
 protected:
  struct LinkEnd {
    std::shared_ptr<LinkLog> log = std::make_shared<LinkLog>();
    std::shared_ptr<Link> link;

    // Returns the link's number for the message.
    uint64_t Send(uint64_t id, std::vector<Buffer> blobs) const {
      v1::Frame head = LinkLog::Head(id, Payload(blobs).size());
      const uint64_t message = Must(link->Enqueue(head, std::move(blobs)));
      link->Flush();
      return message;
    }
  };

  ChannelRig() {
    dialer_->loop().Grow(2);
    socket_threads_.Grow(3);
    door_port_->Start([this](int, int socket) { return door_.Take(socket); });
    bulk_.set_peer(door_address());
    control_.Listen(host_, Acceptor());
    bulk_.Listen(host_, Acceptor());
  }

  ~ChannelRig() override {
    for (const LinkEnd* end : {&client_, &server_}) {
      if (end->link != nullptr) end->link->Close(absl::OkStatus());
    }
    for (const std::shared_ptr<Channel>& channel : channels_) channel->Close();
  }

  std::string door_address() const { return Cat("127.0.0.1:", door_port_->port()); }

  void UseSockets() {
    socket_server_ = std::make_unique<SocketServer>(Acceptor());
    socket_dialer_ = Must(NewGrpcDialer({.token = "unchecked"}));
  }

  // Lets the channel have a socket of its own.
  ChannelOptions WithSocket(ChannelOptions options) {
    options.sockets = &socket_threads_;
    options.door = &door_;
    options.timer = &timer_;
    return options;
  }

  ChannelEnds Handshake(const ChannelOptions& client, const ChannelOptions& server,
                        const MemoryBudget& budget = MemoryBudget()) {
    const auto ends =
        std::make_shared<std::array<Log<absl::StatusOr<std::shared_ptr<Channel>>>, 2>>();
    v1::Hello hello;
    RequestChannel(client, hello);
    Dialer& dialer = socket_dialer_ != nullptr ? *socket_dialer_ : *dialer_;
    dialer.Dial(socket_server_ != nullptr ? socket_server_->address() : bulk_.address(), hello,
                [client, ends](const auto& lane, const absl::StatusOr<v1::Welcome>& welcome) {
                  AcceptChannel(lane, Must(welcome), client,
                                [ends](auto channel) { (*ends)[0].Add(std::move(channel)); });
                });
    const std::shared_ptr<ServerLane> lane = NextAccepted();
    OfferChannel(lane, Must(ParseFrame(lane->received())).frame.hello(), server, budget,
                 [ends](auto channel) { (*ends)[1].Add(std::move(channel)); });
    return Keep({Must((*ends)[0][0]), Must((*ends)[1][0])});
  }

  ChannelEnds Keep(ChannelEnds ends) {
    channels_.insert(channels_.end(), {ends.client, ends.server});
    return ends;
  }

  // Makes `client_` and `server_`, with no data channel. Only the client seals.
  void OpenLink(size_t chunk_bytes, size_t max_unfinished = SIZE_MAX) {
    client_.link = std::make_shared<Link>(Link::Options{chunk_bytes, /*seal=*/true}, client_.log);
    server_.link = std::make_shared<Link>(
        Link::Options{chunk_bytes, /*seal=*/false, max_unfinished}, server_.log);
    dialer_->Dial(control_.address(), {},
                  [link = client_.link](const auto& lane, const auto&) { link->Start(lane); });
    v1::Frame welcome;
    welcome.mutable_welcome();
    server_.link->Send(welcome);
    server_.link->Start(NextAccepted());
    network_.AwaitIdle();
  }

  // Sends messages of many sizes both ways at once.
  void ExpectEverySizeToArrive(size_t chunk_bytes, size_t most_chunks) {
    std::vector<size_t> sizes = {0, 1, 7};
    for (const size_t chunks : {size_t{1}, size_t{2}, size_t{5}, most_chunks}) {
      for (const int off : {-1, 0, 1}) sizes.push_back(chunks * chunk_bytes + off);
    }
    for (size_t id = 0; id < sizes.size(); ++id) {
      for (const LinkEnd* end : {&client_, &server_}) end->Send(id, Blobs(Text(sizes[id], id)));
    }
    for (const LinkEnd* end : {&client_, &server_}) {
      std::set<uint64_t> ids;
      for (size_t i = 0; i < sizes.size(); ++i) {
        EXPECT_EQ(end->log->heads[i], i);
        const LinkLog::Message message = end->log->finished[i];
        EXPECT_OK(message.status);
        EXPECT_TRUE(message.payload == Text(sizes[message.id], message.id)) << sizes[message.id];
        ids.insert(message.id);
      }
      EXPECT_EQ(ids.size(), sizes.size());
      network_.AwaitIdle();
      EXPECT_EQ(end->log->finished.size(), sizes.size());
      EXPECT_EQ(end->log->closed.size(), 0);
    }
  }

  MemoryNetwork network_;
  MemoryRoute& control_ = network_.AddRoute();
  MemoryRoute& bulk_ = network_.AddRoute();
  MemoryHost host_{network_, 2};
  std::unique_ptr<Dialer> dialer_ = network_.NewDialer();
  Timer timer_;
  SocketThreads socket_threads_;
  SocketDoor door_{socket_threads_};
  const std::unique_ptr<sluice::Acceptor> door_port_ =
      Must(sluice::Acceptor::Listen({"127.0.0.1", 0}, absl::Minutes(1)));
  std::unique_ptr<SocketServer> socket_server_;
  std::unique_ptr<Dialer> socket_dialer_;
  LinkEnd client_;
  LinkEnd server_;

 private:
  // Reads each lane's Hello, and leaves the rest to NextAccepted.
  MemoryRoute::Accept Acceptor() {
    return [this](const std::shared_ptr<ServerLane>& lane) {
      lane->Read([this, lane](bool) { accepted_.Add(lane); });
    };
  }
  std::shared_ptr<ServerLane> NextAccepted() { return accepted_[taken_++]; }

  Log<std::shared_ptr<ServerLane>> accepted_;
  size_t taken_ = 0;
  std::vector<std::shared_ptr<Channel>> channels_;
};

struct ChannelKind {
  enum Carrier { kNoLane, kMemoryLane, kGrpcLane, kOwnSocket };

  const char* name;
  Carrier carrier;
  bool shared_memory;
  int window;  // In chunks of kChunk.
};

void PrintTo(const ChannelKind& kind, std::ostream* out) { *out << kind.name; }

std::vector<ChannelKind> ChannelKinds() {
  std::vector<ChannelKind> kinds = {
      {"Memory", ChannelKind::kNoLane, false, kMemoryChannelWindow},
      {"Grpc", ChannelKind::kMemoryLane, false, 256},
      {"SharedMemory", ChannelKind::kMemoryLane, true, SharedSegment::kSlots}};
  kinds.push_back({"Tcp", ChannelKind::kOwnSocket, false, 256});
  kinds.push_back(
      {"SharedMemoryOnOwnSocket", ChannelKind::kOwnSocket, true, SharedSegment::kSlots});
#ifndef ABSL_HAVE_THREAD_SANITIZER
  kinds.push_back({"GrpcOnSocket", ChannelKind::kGrpcLane, false, 256});
  kinds.push_back({"SharedMemoryOnSocket", ChannelKind::kGrpcLane, true, SharedSegment::kSlots});
#endif
  return kinds;
}

class EveryChannel : public ChannelRig, public ::testing::WithParamInterface<ChannelKind> {
 protected:
  EveryChannel() {
    if (GetParam().carrier == ChannelKind::kGrpcLane) UseSockets();
  }

  ChannelEnds NewChannel(size_t chunk_bytes = kChunk) {
    if (GetParam().carrier == ChannelKind::kNoLane) {
      return Keep(NewMemoryChannel(dialer_->loop(), host_.loop));
    }
    ChannelOptions options = {chunk_bytes, GetParam().shared_memory};
    if (GetParam().carrier == ChannelKind::kOwnSocket) options = WithSocket(options);
    return Handshake(options, options);
  }

  // A channel that reports to `sender_` and `receiver_`.
  ChannelEnds StartChannel() {
    ChannelEnds ends = NewChannel();
    ends.client->Start(sender_);
    ends.server->Start(receiver_);
    return ends;
  }

  ChannelEnds AddChannel(size_t chunk_bytes = kChunk) {
    ChannelEnds ends = NewChannel(chunk_bytes);
    client_.link->AddChannel(ends.client);
    server_.link->AddChannel(ends.server);
    return ends;
  }

  // A link whose server has the head of message 1, and a channel to it that the test sends on.
  std::shared_ptr<Channel> BeginMessageByHand(size_t size, bool await_seal = false) {
    OpenLink(kChunk);
    const ChannelEnds ends = NewChannel();
    ends.client->Start(sender_);
    server_.link->AddChannel(ends.server);
    v1::Frame head = LinkLog::Head(1, size);
    head.set_message(1);
    head.set_await_seal(await_seal);
    client_.link->Send(head);
    network_.AwaitIdle();
    return ends.client;
  }

  static void SendChunk(Channel& channel, const Chunk& chunk, const std::string& from,
                        uint64_t offset = 0) {
    ASSERT_TRUE(SpinUntil([&] { return channel.TryReserve(); }));
    ASSERT_OK(channel.Send(chunk, Payload(Blobs(from)), offset));
  }

  void ExpectClosedOnceFor(const std::string& words) {
    EXPECT_ERROR(server_.log->closed[0], kInvalidArgument, words);
    EXPECT_ERROR(client_.log->closed[0], kUnavailable, "broke");
    network_.AwaitIdle();
    EXPECT_EQ(server_.log->closed.size(), 1);
    EXPECT_EQ(server_.log->finished.size(), 0);
  }

  const std::shared_ptr<ChannelLog> sender_ = std::make_shared<ChannelLog>();
  const std::shared_ptr<ChannelLog> receiver_ = std::make_shared<ChannelLog>();
};

INSTANTIATE_TEST_SUITE_P(Kinds, EveryChannel, ::testing::ValuesIn(ChannelKinds()),
                         [](const auto& kind) { return kind.param.name; });

TEST_P(EveryChannel, SendsARangeIntoTheRangeThatTheReceiverNamesAndNowhereElse) {
  const ChannelEnds ends = StartChannel();
  const std::string source = Text(3 * kChunk, 1);
  for (size_t size = 1; size <= kChunk; ++size) {
    const size_t from = kChunk - size / 2;
    const size_t to = 2 * kChunk - size * 2;
    SendChunk(*ends.client, {.message = size, .index = size << 33, .size = size}, source, from);
    const Chunk came = receiver_->came[size - 1];
    EXPECT_EQ(std::tuple(came.message, came.index, came.size), std::tuple(size, size << 33, size));
    std::string expected(3 * kChunk, '.');
    const std::vector<Buffer> blobs = Blobs(expected);
    ends.server->Receive(std::make_shared<ReceiveBuffer>(blobs, [](const auto&) {}), to);
    ASSERT_OK(receiver_->received[size - 1]);
    EXPECT_EQ(Joined(blobs), expected.replace(to, size, source, from, size));
    EXPECT_EQ(sender_->sent[size - 1].message, size);
  }
  network_.AwaitIdle();
  EXPECT_EQ(sender_->sent.size(), kChunk);
  EXPECT_EQ(receiver_->received.size(), kChunk);
  EXPECT_TRUE(receiver_->heard);
}

TEST_P(EveryChannel, StopsAtItsWindowAndKeepsTheOrderAndBytesOfWhatWaits) {
  const ChannelEnds ends = StartChannel();
  const int window = GetParam().window;
  for (int i = 0; i < window; ++i) {
    SendChunk(*ends.client, {1, static_cast<uint64_t>(i), kChunk}, Text(kChunk, i));
    EXPECT_EQ(sender_->sent[i].index, i);
  }
  EXPECT_EQ(receiver_->came[0].index, 0);
  network_.AwaitIdle();
  EXPECT_FALSE(ends.client->ready());
  EXPECT_FALSE(ends.client->TryReserve());
  EXPECT_EQ(receiver_->came.size(), 1);
  // Every other chunk is dropped, which must free its room too and not shift the rest.
  for (int i = 0; i < window; ++i) {
    EXPECT_EQ(receiver_->came[i].index, i);
    if (i % 2 == 1) {
      ends.server->Receive(nullptr, 0);
      continue;
    }
    const std::vector<Buffer> blobs = Blobs(std::string(kChunk, '.'));
    ends.server->Receive(std::make_shared<ReceiveBuffer>(blobs, [](const auto&) {}), 0);
    ASSERT_OK(receiver_->received[i / 2]);
    EXPECT_EQ(Joined(blobs), Text(kChunk, i));
  }
  for (int i = 0; i < window; ++i) SendChunk(*ends.client, {2, 0, 1}, "x");
  EXPECT_EQ(receiver_->received.size(), (window + 1) / 2);
}

TEST_P(EveryChannel, LeavesAClosedBufferAlone) {
  const ChannelEnds ends = StartChannel();
  const std::vector<Buffer> blobs = Blobs("....");
  const auto buffer = std::make_shared<ReceiveBuffer>(blobs, [](const auto&) { ADD_FAILURE(); });
  SendChunk(*ends.client, {1, 0, 4}, "abcd");
  EXPECT_EQ(receiver_->came[0].size, 4);
  buffer->Close();
  ends.server->Receive(buffer, 0);
  EXPECT_OK(receiver_->received[0]);
  EXPECT_EQ(Joined(blobs), "....");
}

TEST_P(EveryChannel, ReportsABreakOnceAndOnlyToTheOtherEnd) {
  const ChannelEnds ends = StartChannel();
  ends.client->Close();
  EXPECT_ERROR(receiver_->broken[0], kUnavailable, "broke");
  network_.AwaitIdle();
  EXPECT_FALSE(ends.client->TryReserve());
  EXPECT_FALSE(ends.server->TryReserve());
  EXPECT_EQ(receiver_->broken.size(), 1);
  EXPECT_EQ(sender_->broken.size(), 0);
}

TEST_P(EveryChannel, CarriesMessagesOfEverySizeBothWaysInSmallChunks) {
  OpenLink(kChunk);
  for (int i = 0; i < 3; ++i) AddChannel();
  ExpectEverySizeToArrive(kChunk, 300);
  EXPECT_EQ(control_.chunks(), 0);
}

TEST_P(EveryChannel, CarriesMessagesOfEverySizeBothWaysInLargeChunks) {
  OpenLink(2 * kMaxInlineBytes);
  AddChannel(2 * kMaxInlineBytes);
  ExpectEverySizeToArrive(2 * kMaxInlineBytes, 6);
}

TEST_P(EveryChannel, AChunkThatOvertakesItsHeadWaitsForIt) {
  OpenLink(kChunk);
  AddChannel();
  control_.Stall(kToServer, true);
  client_.Send(1, Blobs(Text(20 * kChunk, 1)));
  client_.Send(2, Blobs(Text(2 * kChunk, 2)));
  network_.AwaitIdle();
  EXPECT_EQ(server_.log->heads.size(), 0);
  control_.Stall(kToServer, false);
  std::map<uint64_t, std::string> payloads;
  for (const int i : {0, 1})
    payloads[server_.log->finished[i].id] = server_.log->finished[i].payload;
  EXPECT_EQ(payloads[1], Text(20 * kChunk, 1));
  EXPECT_EQ(payloads[2], Text(2 * kChunk, 2));
}

TEST_P(EveryChannel, AMessageWithAllItsChunksWaitsForItsSeal) {
  const std::shared_ptr<Channel> channel = BeginMessageByHand(kChunk + 1, /*await_seal=*/true);
  const std::string payload = Text(kChunk + 1, 1);
  SendChunk(*channel, {1, 1, 1}, payload, kChunk);
  SendChunk(*channel, {1, 0, kChunk}, payload, 0);
  // Once the window has gone round, the receiver has copied those two.
  v1::Frame head = LinkLog::Head(LinkLog::kUnwanted, kChunk);
  head.set_message(2);
  client_.link->Send(head);
  for (int i = 0; i < GetParam().window; ++i) SendChunk(*channel, {2, 0, 1}, "x");
  EXPECT_EQ(server_.log->finished.size(), 0);
  v1::Frame seal;
  seal.set_seal(1);
  client_.link->Send(seal);
  client_.link->Send(seal);
  EXPECT_EQ(server_.log->finished[0].payload, payload);
  network_.AwaitIdle();
  EXPECT_EQ(server_.log->finished.size(), 1);
}

TEST_P(EveryChannel, AnAbandonedMessageEndsOnceAndTheNextArrives) {
  OpenLink(kChunk);
  AddChannel();
  // With the head held up, the channel fills its window and the rest stays with the sender.
  control_.Stall(kToServer, true);
  client_.link->Abandon(client_.Send(1, Blobs(Text(300 * kChunk, 1))));
  client_.Send(2, Blobs(Text(9 * kChunk, 2)));
  control_.Stall(kToServer, false);
  EXPECT_EQ(server_.log->finished[0].id, 1);
  EXPECT_ERROR(server_.log->finished[0].status, kCancelled, "gave up");
  EXPECT_EQ(server_.log->finished[1].payload, Text(9 * kChunk, 2));
  network_.AwaitIdle();
  EXPECT_EQ(server_.log->finished.size(), 2);
}

TEST_P(EveryChannel, AnUnwantedOrUnreadablePayloadCostsOnlyItsOwnMessage) {
  OpenLink(kChunk);
  AddChannel();
  client_.Send(LinkLog::kUnwanted, Blobs(Text(300 * kChunk, 1)));
  const uint64_t unreadable = client_.Send(1, Unreadable(3 * kChunk));
  client_.Send(2, Blobs(Text(9 * kChunk, 2)));
  EXPECT_EQ(client_.log->unsent[0], unreadable);
  EXPECT_ERROR(server_.log->finished[0].status, kCancelled, "gave up");
  EXPECT_EQ(server_.log->finished[1].payload, Text(9 * kChunk, 2));
  EXPECT_EQ(client_.log->unsent.size(), 1);
}

TEST_P(EveryChannel, AChunkPastTheEndClosesTheLink) {
  SendChunk(*BeginMessageByHand(2 * kChunk), {1, 2, kChunk}, Text(kChunk, 1));
  ExpectClosedOnceFor("chunk 2 of 64 bytes does not fit");
}

TEST_P(EveryChannel, AChunkWhoseOffsetWrapsAroundClosesTheLink) {
  SendChunk(*BeginMessageByHand(2 * kChunk), {1, UINT64_MAX / kChunk + 1, kChunk}, Text(kChunk, 1));
  ExpectClosedOnceFor("does not fit");
}

TEST_P(EveryChannel, AChunkThatIsTooShortClosesTheLink) {
  SendChunk(*BeginMessageByHand(2 * kChunk), {1, 0, kChunk - 1}, Text(kChunk, 1));
  ExpectClosedOnceFor("chunk 0 of 63 bytes does not fit");
}

TEST_P(EveryChannel, ALastChunkThatIsTooLongClosesTheLink) {
  SendChunk(*BeginMessageByHand(kChunk + 1), {1, 1, 2}, "ab");
  ExpectClosedOnceFor("chunk 1 of 2 bytes does not fit");
}

TEST_P(EveryChannel, ARepeatedChunkClosesTheLink) {
  const std::shared_ptr<Channel> channel = BeginMessageByHand(2 * kChunk);
  for (int i = 0; i < 2; ++i) SendChunk(*channel, {1, 0, kChunk}, Text(kChunk, 1));
  ExpectClosedOnceFor("chunk 0 of 64 bytes does not fit");
}

TEST_P(EveryChannel, ABreakInTheMiddleOfAMessageClosesBothEndsOnce) {
  const std::shared_ptr<Channel> channel = BeginMessageByHand(2 * kChunk);
  SendChunk(*channel, {1, 0, kChunk}, Text(kChunk, 1));
  EXPECT_EQ(sender_->sent[0].index, 0);
  channel->Close();
  for (const LinkEnd* end : {&server_, &client_}) {
    EXPECT_ERROR(end->log->closed[0], kUnavailable, "broke");
    end->link->Close(absl::OkStatus());
    network_.AwaitIdle();
    EXPECT_EQ(end->log->closed.size(), 1);
    EXPECT_EQ(end->log->finished.size(), 0);
  }
}

using BareLink = ChannelRig;

TEST_F(BareLink, CarriesChunksOnTheControlLane) {
  OpenLink(kChunk);
  ExpectEverySizeToArrive(kChunk, 300);
  EXPECT_GT(control_.chunks(), 600);
}

TEST_F(BareLink, RefusesMoreHalfFinishedMessagesThanItsLimit) {
  OpenLink(kChunk, /*max_unfinished=*/1);
  control_.Stall(kToServer, true);
  for (const int id : {1, 2}) client_.Send(id, Blobs(Text(2 * kChunk, id)));
  control_.Stall(kToServer, false);
  EXPECT_ERROR(server_.log->finished[0].status, kResourceExhausted, "half-finished");
  EXPECT_EQ(server_.log->finished[1].payload, Text(2 * kChunk, 1));
}

TEST_F(BareLink, ClosesOnChunksLargerThanItsOwn) {
  OpenLink(kChunk);
  v1::Frame head = LinkLog::Head(1, 2 * kChunk);
  head.set_message(1);
  head.set_chunk_bytes(2 * kChunk);
  client_.link->Send(head);
  EXPECT_ERROR(server_.log->closed[0], kInvalidArgument, "do not fit the link");
}

TEST_F(BareLink, SendsAnUnfinishedMessageAsItsChunksAreReleased) {
  OpenLink(kChunk);
  const std::string text = Text(3 * kChunk - 1, 1);
  v1::Frame head = LinkLog::Head(1, text.size());
  const uint64_t message = Must(server_.link->EnqueueUnfinished(head, Blobs(text)));
  const auto release = [&](uint64_t offset, uint64_t size) {
    server_.link->Release(message, offset, size);
    server_.link->Flush();
    network_.AwaitIdle();
    return control_.chunks();
  };
  EXPECT_EQ(release(kChunk + 1, 2 * kChunk - 2), 1);
  EXPECT_EQ(release(1, kChunk), 2);
  EXPECT_EQ(client_.log->finished.size(), 0);
  EXPECT_EQ(release(0, 1), 3);
  EXPECT_EQ(client_.log->finished[0].payload, text);
}

TEST_F(BareLink, ClosesOnCreditThatWasNotEarned) {
  OpenLink(kChunk);
  v1::Frame frame;
  frame.set_freed_slots(1);
  client_.link->Send(frame);
  EXPECT_ERROR(server_.log->closed[0], kInvalidArgument, "too many slots");
}

TEST_F(BareLink, ClosesOnAChunkThatNamesSharedMemory) {
  OpenLink(kChunk);
  v1::Frame frame;
  frame.set_chunk_of(1);
  frame.set_shared_bytes(kChunk);
  client_.link->Send(frame);
  EXPECT_ERROR(server_.log->closed[0], kInvalidArgument, "shares no memory");
}

using ChannelHandshake = ChannelRig;

TEST_F(ChannelHandshake, PicksSharedMemoryOnlyIfBothEndsWantItAndCanHaveIt) {
  auto shared_ends = [](const ChannelEnds& ends) {
    return (dynamic_cast<SharedMemoryChannel*>(ends.client.get()) != nullptr) +
           (dynamic_cast<SharedMemoryChannel*>(ends.server.get()) != nullptr);
  };
  EXPECT_EQ(shared_ends(Handshake({kChunk, true}, {kChunk, true})), 2);
  EXPECT_EQ(shared_ends(Handshake({kChunk, false}, {kChunk, true})), 0);
  EXPECT_EQ(shared_ends(Handshake({kChunk, true}, {kChunk, false})), 0);
  EXPECT_EQ(shared_ends(Handshake({kChunk, true}, {kChunk, true}, MemoryBudget(kChunk))), 0);
  // The client declines a segment of the wrong size, and the server then frees it.
  const MemoryBudget budget;
  EXPECT_EQ(shared_ends(Handshake({2 * kChunk, true}, {kChunk, true}, budget)), 0);
  network_.AwaitIdle();
  EXPECT_EQ(budget.used(), 0);
}

TEST_F(ChannelHandshake, PicksASocketOnlyIfBothEndsWantItAndItIsAdmitted) {
  const auto kinds = [this](const ChannelOptions& client, const ChannelOptions& server) {
    const ChannelEnds ends = Handshake(client, server);
    return Cat(ends.client->kind(), " ", ends.server->kind());
  };
  const ChannelOptions with = WithSocket({kChunk});
  EXPECT_EQ(kinds(with, with), "TCP TCP");
  EXPECT_EQ(kinds({kChunk}, with), "gRPC gRPC");
  EXPECT_EQ(kinds(with, {kChunk}), "gRPC gRPC");
  // What a proxy may do: refuse the connection, answer it itself, or never answer.
  const auto proxy = Must(sluice::Acceptor::Listen({"127.0.0.1", 0}, absl::Minutes(1)));
  const auto held = std::make_shared<Log<std::shared_ptr<Descriptor>>>();
  proxy->Start([held](int, int socket) {
    if (held->size() == 0) send(socket, "HTTP/1.1 400", 12, MSG_NOSIGNAL);
    held->Add(std::make_shared<Descriptor>(socket));
    return true;
  });
  const std::string address = Cat("127.0.0.1:", proxy->port());
  for (const std::string& peer : {std::string("127.0.0.1:0"), address, address}) {
    bulk_.set_peer(peer);
    EXPECT_EQ(kinds(with, with), "gRPC gRPC") << peer;
  }
  EXPECT_EQ(held->size(), 2);
}

TEST_F(ChannelHandshake, ATicketAdmitsOneConnectionWhileItExists) {
  const auto admits = [this](const std::string& secret) {
    const auto answer = std::make_shared<Log<bool>>();
    PresentTicket(socket_threads_, timer_, door_address(), secret,
                  [answer](const auto& socket) { answer->Add(socket != nullptr); });
    return (*answer)[0];
  };
  SocketDoor::Ticket ticket(door_);
  std::string wrong = ticket.secret();
  wrong.back() ^= 1;
  EXPECT_FALSE(admits(wrong));
  EXPECT_FALSE(admits(ticket.secret().substr(0, 8)));
  const std::string expired = SocketDoor::Ticket(door_).secret();
  EXPECT_FALSE(admits(expired));
  EXPECT_TRUE(admits(ticket.secret()));
  EXPECT_FALSE(admits(ticket.secret()));
  EXPECT_NE(ticket.Redeem(), nullptr);
  EXPECT_FALSE(admits(ticket.secret()));
}

TEST_F(ChannelHandshake, AServerBreaksASocketThatDoesNotAnswerItsPings) {
  ChannelOptions options = WithSocket({kChunk});
  options.patience = absl::Seconds(1);
  const std::array logs = {std::make_shared<ChannelLog>(), std::make_shared<ChannelLog>()};
  const std::array ends = {Handshake(options, options), Handshake(options, options)};
  for (const int i : {0, 1}) ends[i].server->Start(logs[i]);
  ends[0].client->Start(std::make_shared<ChannelLog>());
  EXPECT_ERROR(logs[1]->broken[0], kUnavailable, "broke");
  EXPECT_EQ(logs[0]->broken.size(), 0);
}

}  // namespace
}  // namespace sluice::test
