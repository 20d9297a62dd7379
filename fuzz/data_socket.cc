// What a server reads from a data socket: a ticket at the door, and then headers and chunks. Only
// the ticket admits, and a message that ends well has had each of its bytes written once.
//
// The input is a byte that chooses the channel, and then pieces with a separator after each. The
// first is shown at the door. Each other starts with a byte for what it is.
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>

#include "fuzz/scripted_lane.h"
#include "fuzz/wire_script.h"
#include "transport/channel/shared_memory_channel.h"
#include "transport/channel/socket_door.h"
#include "transport/channel/tcp_channel.h"
#include "transport/link.h"

namespace sluice::fuzz {
namespace {

enum PieceKind : char {
  kSocketBytes,
  kControlFrame,
  // The server sends a message of that many bytes, for which the client may return credit.
  kAnswerBytes,
  kPieceKinds,
};

constexpr size_t kSocketChunkBytes = 2 * kMinChunkBytes;
// It stands for the ticket's secret, which is random.
constexpr std::string_view kSecretMark = "SECRET";

// A head's `timeout_ms` is the size of its payload.
class CheckingHandler final : public Link::Handler {
 public:
  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    const size_t size = frame.request().timeout_ms() % 1024;
    if (frame.message() == 0 || size == 0) return nullptr;
    const auto writes = std::make_shared<std::vector<int>>(size);
    const std::string blank(size, '\0');
    auto buffer = std::make_shared<ReceiveBuffer>(
        std::vector{ExactCopy(blank.substr(size / 3)), ExactCopy(blank.substr(0, size / 3))},
        [writes](const absl::StatusOr<std::vector<Buffer>>& blobs) {
          Require(!blobs.ok() || std::ranges::count(*writes, 1) == std::ssize(*writes),
                  "a whole message has each byte once");
        });
    buffer->Observe([writes](uint64_t offset, uint64_t bytes) {
      for (uint64_t at = offset; at < offset + bytes; ++at) ++writes->at(at);
    });
    return buffer;
  }
  void OnSendFailed(uint64_t, const absl::Status&) override {}
  void OnClosed(const absl::Status&) override { closed = true; }

  std::atomic<bool> closed = false;
};

// Returns the server's end if the door admits it.
std::shared_ptr<Socket> Knock(SocketDoor& door, std::string words, Descriptor& client) {
  SocketDoor::Ticket ticket(door);
  const size_t mark = words.find(kSecretMark);
  if (mark != words.npos) words.replace(mark, kSecretMark.size(), ticket.secret());
  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "a socket opens");
  client = Descriptor(ends[0]);
  send(client.get(), words.data(), words.size(), MSG_NOSIGNAL);
  if (!door.Take(ends[1])) close(ends[1]);
  std::shared_ptr<Socket> admitted = ticket.Redeem();
  Require(admitted == nullptr || mark != words.npos, "only the secret admits");
  return admitted;
}

// A reader that waits for a head leaves bytes unread, so this gives up soon.
void LetRead(const Socket& socket, const CheckingHandler& handler) {
  int unread = 1;
  for (int turn = 0; turn < 200 && unread > 0 && !handler.closed; ++turn) {
    std::this_thread::yield();
    ioctl(socket.fd(), FIONREAD, &unread);
  }
}

std::string HeadPiece(uint64_t message, uint64_t size, uint64_t chunk_bytes) {
  v1::Frame frame;
  frame.mutable_request()->set_timeout_ms(size);
  frame.set_message(message);
  frame.set_chunk_bytes(chunk_bytes);
  return static_cast<char>(kControlFrame) + frame.SerializeAsString() + std::string(kEventEnd);
}

std::string ChunkPiece(const SocketChannel::Header& header, bool with_body) {
  constexpr size_t kAlignment = SocketChannel::kAlignment;
  const size_t after =
      with_body ? header.size + -header.size % kAlignment : -header.size % kAlignment;
  return Cat(std::string(1, kSocketBytes),
             std::string_view(reinterpret_cast<const char*>(&header), sizeof header),
             std::string(after, 'x'), kEventEnd);
}

}  // namespace

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const bool tcp : {true, false}) {
    seeds.push_back(Cat(std::string(1, tcp ? 0 : 1), "\x89SLUICE\r\n\r\n", kSecretMark, kEventEnd,
                        HeadPiece(1, 200, 0), ChunkPiece({1, 1, 72}, tcp),
                        ChunkPiece({1, 0, 128}, tcp), std::string(1, kAnswerBytes),
                        std::string(300, 'a'), kEventEnd, ChunkPiece({.credit = 1, .ping = 1}, tcp),
                        ChunkPiece({2, 0, 64}, tcp), HeadPiece(2, 65, 64),
                        ChunkPiece({2, 1, 1}, tcp)));
  }
  return seeds;
}

void TestOne(std::string_view input) {
  const bool tcp = TakeByte(input) % 2 == 0;
  SocketThreads threads;
  threads.Grow(1);
  SocketDoor door(threads);
  Descriptor client;
  const auto socket = Knock(door, std::string(TakeUntil(input, kEventEnd)), client);
  if (socket == nullptr) return;
  const auto handler = std::make_shared<CheckingHandler>();
  const auto lane = std::make_shared<ScriptedLane>();
  const auto link = std::make_shared<Link>(
      Link::Options{.chunk_bytes = kSocketChunkBytes, .max_unfinished = 4}, handler);
  link->Start(lane);
  if (tcp) {
    link->AddChannel(std::make_shared<TcpChannel>(socket, kSocketChunkBytes));
  } else {
    link->AddChannel(std::make_shared<SharedMemorySocketChannel>(
        socket, Must(SharedSegment::Create(kSocketChunkBytes, MemoryBudget()))));
  }
  while (!input.empty()) {
    std::string_view piece = TakeUntil(input, kEventEnd);
    const int kind = TakeByte(piece) % kPieceKinds;
    if (kind == kSocketBytes) send(client.get(), piece.data(), piece.size(), MSG_NOSIGNAL);
    if (kind == kControlFrame) lane->Feed(piece);
    if (kind == kAnswerBytes) {
      v1::Frame head;
      RequireOk(link->Enqueue(head, {ExactCopy(piece)}).status());
      link->Flush();
    }
    LetRead(*socket, *handler);
  }
  link->Close(absl::OkStatus());
  threads.Stop();
}

}  // namespace sluice::fuzz
