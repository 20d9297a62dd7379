#include "server/cluster/node.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/time/clock.h"
#include "core/endpoint.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/folder.h"
#include "server/cluster/etcd_arbiter.h"
#include "server/cluster/map_changes.h"
#include "server/cluster/merged_status.h"

namespace sluice {
namespace {

constexpr absl::Duration kTickEvery = absl::Milliseconds(20);
// How long a server that stops waits for the arbiter.
constexpr absl::Duration kPatienceToAnnounce = absl::Seconds(2);
constexpr absl::Duration kPatienceForMembers = absl::Seconds(2);

// A server calls the others with its own token and certificate.
Credentials PeerCredentials(const ServerOptions& options) {
  Credentials credentials = options.credentials;
  if (!options.peer_ca_file.empty()) credentials.ca_file = options.peer_ca_file;
  if (credentials.ca_file.empty()) credentials.ca_file = credentials.cert_file;
  return credentials;
}

absl::StatusOr<std::unique_ptr<Arbiter>> NewArbiter(const ServerOptions& options) {
  if (!options.cluster.starts_with(kEtcdScheme)) return NewFolderArbiter(options.cluster);
  const bool has_own = !options.etcd_credentials.ca_file.empty();
  return NewEtcdArbiter(options.cluster,
                        has_own ? options.etcd_credentials : PeerCredentials(options));
}

std::string AdvertisedAddress(const ServerOptions& options, int port) {
  HostPort address = *ParseHostPort(options.advertise.empty() ? options.listen : options.advertise);
  if (address.port == 0) address.port = port;
  if (address.host == "0.0.0.0" || address.host == "::") {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    address.host = name.data();
  }
  return address.ToString();
}

absl::StatusOr<std::string> DescribeSettings(const ServerOptions& options) {
  constexpr std::array kModes = {"sync", "async", "ssp", "geo"};
  checkpoint::Folder folder(options.checkpoint_dir);
  if (!options.checkpoint_dir.empty()) RETURN_IF_ERROR(folder.Prepare());
  return Cat("--backups ", options.backups, " --trainers ", options.trainers, " --mode ",
             kModes.at(static_cast<int>(options.mode)), " --failover-timeout ",
             FormatSeconds(options.failover_timeout), " --checkpoint-every ",
             options.checkpoint_every,
             folder.id() == 0 ? " and no checkpoint folder"
                              : Cat(" and checkpoint folder ", folder.id() % 1000000));
}

}  // namespace

absl::Status CheckClusterOptions(const ServerOptions& options) {
  const Credentials& etcd = options.etcd_credentials;
  if (!options.cluster.starts_with(kEtcdScheme) && !(etcd.ca_file + etcd.cert_file).empty())
    return InvalidArgument("--etcd-ca and --etcd-cert need --cluster etcd://HOST:PORT/PREFIX");
  if (options.cluster.empty()) {
    const char* flag = options.backups != 0            ? "--backups"
                       : options.partitions != 0       ? "--partitions"
                       : !options.advertise.empty()    ? "--advertise"
                       : !options.peer_ca_file.empty() ? "--peer-ca"
                                                       : nullptr;
    if (flag == nullptr) return absl::OkStatus();
    return InvalidArgument(flag, " needs --cluster, with a folder that the servers share or ",
                           "etcd://HOST:PORT/PREFIX");
  }
  if (!options.cluster.starts_with(kEtcdScheme) &&
      (options.cluster.starts_with("etcd:") || options.cluster.find("://") != std::string::npos))
    return InvalidArgument(Quote(options.cluster),
                           " is neither a folder nor etcd://HOST:PORT/PREFIX");
  if (options.backups < 0 || options.backups > 1)
    return InvalidArgument("--backups is 0 or 1, not ", options.backups);
  if (options.backups == 1 && options.server_count == 1)
    return InvalidArgument("--backups 1 needs at least 2 servers");
  if (options.partitions < 0 || options.partitions > kShards ||
      (options.partitions != 0 && options.partitions < options.server_count)) {
    return InvalidArgument("--partitions must be between the number of servers and ", kShards,
                           ", not ", options.partitions);
  }
  if (options.failover_timeout < absl::Milliseconds(100))
    return InvalidArgument("--failover-timeout must be at least 100ms");
  if (FollowsCheckpoints(options))
    return InvalidArgument(
        "--serve without --trainers only reads; start more servers, not a cluster");
  if (!etcd.cert_file.empty() && etcd.ca_file.empty())
    return InvalidArgument("--etcd-cert needs --etcd-ca");
  if (!options.peer_ca_file.empty() && options.credentials.cert_file.empty())
    return InvalidArgument("--peer-ca needs --tls-cert");
  if (options.advertise.empty()) return absl::OkStatus();
  return Annotate(ParseHostPort(options.advertise).status(), "--advertise");
}

absl::StatusOr<std::unique_ptr<ClusterNode>> ClusterNode::Create(
    const ServerOptions& options, std::shared_ptr<ServerResources> resources, Engine& lobby,
    LinkTable& links) {
  ASSIGN_OR_RETURN(std::unique_ptr<Arbiter> arbiter, NewArbiter(options));
  ASSIGN_OR_RETURN(std::unique_ptr<Dialer> for_watch, NewGrpcDialer(PeerCredentials(options)));
  ASSIGN_OR_RETURN(std::unique_ptr<Dialer> for_backups, NewGrpcDialer(PeerCredentials(options)));
  return std::make_unique<ClusterNode>(options, std::move(resources), lobby, links,
                                       std::move(arbiter), std::move(for_watch),
                                       std::move(for_backups));
}

ClusterNode::ClusterNode(const ServerOptions& options, std::shared_ptr<ServerResources> resources,
                         Engine& lobby, LinkTable& links, std::unique_ptr<Arbiter> arbiter,
                         std::unique_ptr<Dialer> for_watch, std::unique_ptr<Dialer> for_backups)
    : options_(options),
      lobby_(lobby),
      links_(links),
      context_(options, std::move(resources)),
      watch_dialer_(std::move(for_watch)),
      watch_({.self = context_.server_id, .on_map = std::bind_front(&ClusterNode::OnMap, this)},
             *watch_dialer_, context_.timer),
      failures_(watch_, options.failover_timeout),
      copies_(context_, std::bind_front(&ClusterNode::HangUp, this)),
      keeper_(options, std::move(arbiter), watch_, failures_,
              [this](absl::Duration patience) { return copies_.Report(patience); }) {
  context_.dialer = std::move(for_backups);
  context_.dialer->UsePeersOf(*watch_dialer_);
  context_.wake = [this] { Wake(); };
}

ClusterNode::~ClusterNode() {
  context_.timer.Stop();
  watch_dialer_.reset();
  context_.senders.reset();
  context_.dialer.reset();
}

absl::Status ClusterNode::Join(int port) {
  MapServer self;
  self.set_id(context_.server_id);
  self.set_address(AdvertisedAddress(options_, port));
  self.set_founders(options_.server_count);
  ASSIGN_OR_RETURN(*self.mutable_settings(), DescribeSettings(options_));
  RETURN_IF_ERROR(keeper_.Join(self));
  joined_ = true;
  const MapPtr map = watch_.map();
  const MapServer* listed = FindServer(*map, self.id());
  const bool is_spare =
      listed != nullptr && listed->role() == MapServer::SPARE && !map->partitions().empty();
  LogInfo(
      Cat("in the cluster as ", self.address(),
          is_spare ? Cat(", a spare; to use it, run: sluice resize --add ", self.address()) : ""));
  reconciler_.Schedule(Clock::now(), [this] { Tick(); });
  if (is_spare) reconciler_.Schedule(After(kPatienceForMembers), [this] { WarnIfNoMemberRuns(); });
  return absl::OkStatus();
}

void ClusterNode::WarnIfNoMemberRuns() const {
  std::string silent;
  for (const MapPtr map = watch_.map(); const MapServer& server : map->servers()) {
    if (server.role() == MapServer::SPARE) continue;
    if (server.id() == context_.server_id || watch_.IsLinkedTo(server)) return;
    silent = server.address();
  }
  LogWarning(Cat(options_.cluster, " has the map of a job whose servers do not answer, such as ",
                 silent, "; start those again at their addresses, or, if that job is over, ",
                 "delete the map or give this one another --cluster"));
}

void ClusterNode::OnMap(const MapPtr& map) {
  for (const std::string& line :
       DescribeChanges(*std::exchange(logged_, map), *map, context_.server_id))
    LogInfo(Cat("epoch ", map->epoch(), ": ", line));
  Wake();
  links_.SendMap(*map);
}

void ClusterNode::Wake() {
  keeper_.Wake();
  if (wake_is_due_.exchange(true)) return;
  reconciler_.Schedule(Clock::now(), [this] {
    wake_is_due_ = false;
    copies_.Reconcile(watch_.map());
  });
}

void ClusterNode::Tick() {
  failures_.NoteRunning();
  copies_.Reconcile(watch_.map());
  reconciler_.Schedule(After(kTickEvery), [this] { Tick(); });
}

bool ClusterNode::HasEnded() const {
  const std::vector<std::shared_ptr<Engine>> primaries = copies_.Primaries();
  const auto has_ended = [](const auto& engine) {
    return engine->WaitForJob(absl::ZeroDuration());
  };
  const auto has_failed = [&](const auto& engine) {
    return !engine->job_failure().ok() && has_ended(engine);
  };
  if (primaries.empty()) return watch_.map()->ended();
  return std::ranges::any_of(primaries, has_failed) ||
         (copies_.IsSettled(watch_.map()->epoch()) && std::ranges::all_of(primaries, has_ended));
}

bool ClusterNode::WaitForJob(Deadline deadline) {
  for (;; absl::SleepFor(std::min(kTickEvery, Until(deadline)))) {
    const MapPtr map = watch_.map();
    const bool has_left =
        FindServer(*map, context_.server_id) == nullptr && copies_.IsSettled(map->epoch());
    if (has_left || HasEnded() || !copies_.failure().ok()) return true;
    if (Clock::now() >= deadline) return false;
  }
}

absl::Status ClusterNode::job_failure() const {
  absl::Status failure = copies_.failure();
  for (const std::shared_ptr<Engine>& engine : copies_.Primaries())
    failure.Update(engine->job_failure());
  return failure;
}

v1::ServerStatus ClusterNode::Status() const {
  std::vector<v1::ServerStatus> partitions;
  for (const std::shared_ptr<Engine>& engine : copies_.Primaries())
    partitions.push_back(engine->Status());
  v1::ServerStatus status = MergeStatus(lobby_.Status(), partitions);
  v1::ServerStatus::Cluster& cluster = *status.mutable_cluster();
  *cluster.mutable_map() = *watch_.map();
  cluster.set_server_id(context_.server_id);
  cluster.set_arbiter_error(std::string(keeper_.arbiter_error().message()));
  cluster.set_primaries(partitions.size());
  cluster.set_copied_bytes(context_.copied_bytes);
  cluster.set_replicated_bytes(context_.replicated_bytes);
  return status;
}

bool ClusterNode::Announce(MapServer::State state, bool job_ended, Deadline deadline) {
  keeper_.AnnounceStop(state, job_ended);
  const auto shows_it = [&](const v1::ClusterMap& map) {
    const MapServer* self = FindServer(map, context_.server_id);
    return self == nullptr || self->state() == state;
  };
  return shows_it(*watch_.Await(shows_it, std::min(deadline, After(kPatienceToAnnounce))));
}

std::vector<std::shared_ptr<Engine>> ClusterNode::HandOver(Deadline deadline) {
  if (!joined_) return {};
  const bool job_ended = HasEnded() && (!options_.serve || !job_failure().ok());
  owes_handover_ = !Announce(MapServer::STOPPING, job_ended, deadline) && !job_ended;
  return AwaitSettled(deadline);
}

std::vector<std::shared_ptr<Engine>> ClusterNode::FinishTakeovers() {
  if (!joined_ || options_.checkpoint_dir.empty()) return {};
  if (keeper_.arbiter_error().ok()) Announce(MapServer::STOPPING, false, Deadline::max());
  // Leases and handovers end by themselves, so this waits for nothing but the disk.
  return AwaitSettled(Deadline::max());
}

std::vector<std::shared_ptr<Engine>> ClusterNode::AwaitSettled(Deadline deadline) const {
  const uint64_t epoch = watch_.map()->epoch();
  while (!copies_.IsSettled(epoch) && copies_.failure().ok() && Clock::now() < deadline)
    absl::SleepFor(absl::Milliseconds(2));
  return copies_.Primaries();
}

void ClusterNode::HangUpWhereBackupsWait() {
  if (!owes_handover_) return;
  const MapPtr map = watch_.map();
  for (const std::shared_ptr<Engine>& engine : copies_.Primaries()) {
    const int partition = engine->options().server_index;
    if (partition < map->partitions_size() && HasBackup(*map, map->partitions(partition)))
      HangUp(*engine);
  }
}

void ClusterNode::HangUp(Engine& engine) {
  engine.gate().Close();
  engine.Drain();
  links_.CloseLinksOf(engine);
}

void ClusterNode::Leave() {
  if (joined_ && keeper_.arbiter_error().ok()) Announce(MapServer::STOPPED, false, Deadline::max());
  keeper_.Stop();
  watch_.Close();
  reconciler_.Stop();
  copies_.Close();
}

absl::StatusOr<std::shared_ptr<Engine>> ClusterNode::FindPrimary(const Caller& caller) {
  if (const int count = partitions(); count != 0 && caller.server_count != count)
    return Aborted("the cluster has formed anew, with ", count, " partitions; connect anew");
  return copies_.FindPrimary(caller.server_index);
}

absl::StatusOr<std::shared_ptr<FeedHandler>> ClusterNode::AcceptFeed(const v1::Feed& feed,
                                                                     v1::Welcome& welcome) {
  const std::shared_ptr<Backup> backup =
      feed.cluster() == watch_.map()->id() ? copies_.FindBackup(feed.copy()) : nullptr;
  if (backup == nullptr) return Unavailable("it has no such backup");
  welcome.set_heartbeat_timeout_ms(absl::ToInt64Milliseconds(options_.heartbeat_timeout));
  return backup->Accept(feed.term(), welcome);
}

void ClusterNode::Greet(const Caller& caller, const v1::Hello& hello, v1::Welcome& welcome) {
  if (hello.watches() && !caller.read_only && caller.server_count > options_.backups)
    keeper_.OfferAsFounder(caller.server_count);
  *welcome.mutable_cluster() = *watch_.map();
  welcome.set_server_id(context_.server_id);
}

Reply ClusterNode::Serve(const Caller& caller, const v1::Request& request) {
  Reply reply;
  if (request.has_resize()) {
    reply.status = caller.read_only ? PermissionDenied("this token may only read")
                                    : keeper_.Resize(request.resize());
  } else if (!request.has_get_status()) {
    reply.status =
        FailedPrecondition("this server is in a cluster, and the link is for no partition");
  }
  if (reply.status.ok()) *reply.response.mutable_status() = Status();
  return reply;
}

}  // namespace sluice
