#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/options.h"

namespace grpc {
class Channel;
class ChannelCredentials;
class ServerBuilder;
class ServerCredentials;
}  // namespace grpc

// The gRPC settings of both ends.
namespace sluice {

inline constexpr char kSessionMethod[] = "/sluice.v1.ParameterServer/Session";
inline constexpr char kTokenHeader[] = "authorization";
inline constexpr char kTokenScheme[] = "Bearer ";

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(
    const Credentials& credentials);
// The files are read again every second, so new connections get a rotated certificate.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(
    const Credentials& credentials);

// A grpc::Channel with a socket and a name lookup of its own, that ignores HTTP proxies. With a
// numeric `peer` it connects there, and `address` is only what a certificate must name.
std::shared_ptr<grpc::Channel> NewGrpcConnection(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials,
    const std::string& peer = "");

// The server pings each connection that has a call open and is idle for a second, and closes one
// that does not answer within `ping_timeout`.
void ConfigureServer(grpc::ServerBuilder& builder, absl::Duration ping_timeout = absl::Seconds(30));

}  // namespace sluice
