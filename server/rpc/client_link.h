#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/rpc/cluster_service.h"
#include "server/rpc/link_memory.h"
#include "server/rpc/link_table.h"
#include "server/rpc/trace_relay.h"
#include "transport/channel/socket_door.h"
#include "transport/event_loop.h"
#include "transport/messages/version.h"

namespace sluice {

// The server's side of one client's link. It passes requests to an engine, and their replies back.
// Thread-safe: a reply may come from any thread.
class ClientLink final : public Link::Handler {
 public:
  // What the links of one server have in common.
  struct Shared {
    // What the server tells its clients.
    const Version version;
    Telemetry& telemetry;
    TraceRelay traces{telemetry.trace()};
    LinkTable links;
    // Null unless the server offers sockets.
    SocketDoor* door = nullptr;
    // Who sent the newest request.
    std::atomic<uint64_t> last_client = 0;
  };

  // `lobby_of` is set if the link is to a server of a cluster, and for no partition.
  ClientLink(Shared& shared, std::shared_ptr<Engine> engine, ClusterService* lobby_of,
             EventLoop& loop, const Caller& caller, const v1::Hello& hello,
             std::shared_ptr<MemoryAccount> account);

  void set_link(const std::shared_ptr<Link>& link) { link_ = link; }
  LinkMemory& memory() { return memory_; }

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override;
  void AfterFrame(const v1::Frame& frame) override;
  void OnSendFailed(uint64_t, const absl::Status& why) override { link_.lock()->Close(why); }
  void OnClosed(const absl::Status&) override;

 private:
  void Forget(const v1::Frame& frame);
  std::shared_ptr<ReceiveBuffer> OnRequest(v1::Request&& head, bool chunked);
  Reply Trace(const v1::Trace& request);

  Shared& shared_;
  const std::shared_ptr<Engine> held_engine_;
  Engine& engine_;
  ClusterService* const lobby_of_;
  EventLoop& loop_;
  const Caller caller_;
  // Hello.server_id.
  const uint64_t peer_;
  const std::string client_version_;
  const bool leads_reviews_;
  LinkMemory memory_;
  std::weak_ptr<Link> link_;
  std::atomic<bool> said_goodbye_ = false;
  std::atomic<bool> returning_ = false;
};

}  // namespace sluice
