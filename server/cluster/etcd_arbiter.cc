// The map is the key PREFIX/map. A transaction replaces it, if the key PREFIX/epoch still names the
// map before.

#include "server/cluster/etcd_arbiter.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/endpoint.h"
#include "core/status.h"
#include "core/text.h"
#include "proto/etcd.pb.h"
#include "transport/grpc_settings.h"

namespace sluice {
namespace {

constexpr absl::Duration kEtcdTimeout = absl::Seconds(2);

class EtcdArbiter final : public Arbiter {
 public:
  EtcdArbiter(std::vector<std::string> endpoints, const std::string& prefix, Credentials tls)
      : endpoints_(std::move(endpoints)),
        map_key_(prefix + "/map"),
        epoch_key_(prefix + "/epoch"),
        tls_(std::move(tls)) {}

  absl::StatusOr<v1::ClusterMap> Read() override {
    etcd::RangeRequest request;
    request.set_key(map_key_);
    ASSIGN_OR_RETURN(const auto response, Call<etcd::RangeResponse>("Range", request));
    v1::ClusterMap map;
    if (response.found().empty() ||
        (map.ParseFromString(response.found(0).value()) && map.epoch() != 0))
      return map;
    return DataLoss("etcd's key ", Quote(map_key_), " is not a cluster's map; use another prefix");
  }

  absl::Status Propose(const v1::ClusterMap& next) override {
    etcd::TxnRequest request;
    etcd::Compare& is_next = *request.add_conditions();
    if (next.epoch() == 1) {
      is_next.set_key(map_key_);
      is_next.set_version(0);
    } else {
      is_next.set_key(epoch_key_);
      is_next.set_property(etcd::Compare::VALUE);
      is_next.set_value(Cat(next.id(), ' ', next.epoch() - 1));
    }
    const auto put = [&](const std::string& key, std::string value) {
      etcd::PutRequest& one = *request.add_if_all_hold()->mutable_put();
      one.set_key(key);
      one.set_value(std::move(value));
    };
    put(epoch_key_, Cat(next.id(), ' ', next.epoch()));
    put(map_key_, next.SerializeAsString());
    return Call<etcd::TxnResponse>("Txn", request).status();
  }

 private:
  // After an error, the next call goes to the next endpoint, on a new connection.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(const char* method, const Request& request) {
    const std::string& endpoint = endpoints_[attempts_ % endpoints_.size()];
    if (connection_ == nullptr) {
      ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(tls_));
      connection_ = NewGrpcConnection(endpoint, credentials);
    }
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kEtcdTimeout));
    grpc::CompletionQueue queue;
    Response response;
    grpc::Status status;
    const auto call =
        grpc::TemplatedGenericStub<Request, Response>(connection_)
            .PrepareUnaryCall(&context, Cat("/etcdserverpb.KV/", method), request, &queue);
    call->StartCall();
    call->Finish(&response, &status, this);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    if (status.ok()) return response;
    connection_ = nullptr;
    ++attempts_;
    return Unavailable("cannot use etcd at ", endpoint,
                       tls_.ca_file.empty() ? ", without" : ", with",
                       " TLS: ", status.error_message());
  }

  const std::vector<std::string> endpoints_;
  const std::string map_key_;
  const std::string epoch_key_;
  const Credentials tls_;
  size_t attempts_ = 0;
  std::shared_ptr<grpc::Channel> connection_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arbiter>> NewEtcdArbiter(std::string_view url,
                                                        const Credentials& tls) {
  const std::string rest(
      url.substr(kEtcdScheme.size(), url.find_last_not_of('/') + 1 - kEtcdScheme.size()));
  const size_t slash = rest.find('/');
  if (slash == std::string::npos)
    return InvalidArgument(Quote(url),
                           " lacks a prefix for the job, as in etcd://HOST:2379/my-job");
  std::vector<std::string> endpoints = absl::StrSplit(rest.substr(0, slash), ',');
  for (const std::string& endpoint : endpoints)
    RETURN_IF_ERROR(Annotate(ParseHostPort(endpoint).status(), Quote(url)));
  RETURN_IF_ERROR(ClientCredentials(tls).status());
  return std::make_unique<EtcdArbiter>(std::move(endpoints), rest.substr(slash), tls);
}

}  // namespace sluice
