#include "transport/grpc_settings.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <sstream>

#include "core/hash.h"
#include "core/status.h"
#include "sluice/buffer.h"

namespace sluice {
namespace {

struct Setting {
  const char* name;
  int value;
};

constexpr std::array<Setting, 4> kSharedSettings = {{
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, INT_MAX},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 * kMiB},
    // How far a sender may run ahead of the reads on its stream, so that a long link stays full.
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 * kMiB},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
}};

// Shutting gRPC down, as dropping its last object would, can block for ten seconds after a large
// write. So it stays up.
void KeepGrpcAlive() { [[maybe_unused]] static const bool started = (grpc_init(), true); }

struct Pems {
  std::string ca;
  std::string cert;
  std::string key;
};

absl::StatusOr<std::string> ReadPem(const std::string& path, const char* marker) {
  if (path.empty()) return "";
  std::ifstream file(path);
  if (!file) return NotFound("cannot read ", path);
  std::ostringstream text;
  text << file.rdbuf();
  if (text.view().find(marker) == std::string::npos) {
    return InvalidArgument(path, " is not a PEM file with a ", marker);
  }
  return text.str();
}

absl::StatusOr<Pems> ReadPems(const Credentials& credentials) {
  if (credentials.cert_file.empty() != credentials.key_file.empty()) {
    return InvalidArgument("a TLS certificate and its key must be given together");
  }
  Pems pems;
  ASSIGN_OR_RETURN(pems.ca, ReadPem(credentials.ca_file, "CERTIFICATE"));
  ASSIGN_OR_RETURN(pems.cert, ReadPem(credentials.cert_file, "CERTIFICATE"));
  ASSIGN_OR_RETURN(pems.key, ReadPem(credentials.key_file, "PRIVATE KEY"));
  return pems;
}

grpc_ssl_client_certificate_request_type ClientCertificateRule(const Pems& pems) {
  return pems.ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                         : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
}

// gRPC reports bad certificates only when it binds an address with fixed ones. So this starts a
// server that has no service, on a local socket with a random name, and stops it again.
bool GrpcAcceptsPems(const Pems& pems) {
  grpc::SslServerCredentialsOptions options(ClientCertificateRule(pems));
  options.pem_root_certs = pems.ca;
  options.pem_key_cert_pairs.push_back({pems.key, pems.cert});
  grpc::ServerBuilder builder;
  builder.AddListeningPort(Cat("unix-abstract:sluice-", RandomId()),
                           grpc::SslServerCredentials(options));
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const bool started = builder.BuildAndStart() != nullptr;
  queue->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) {
  }
  return started;
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ClientCredentials(
    const Credentials& credentials) {
  ASSIGN_OR_RETURN(const Pems pems, ReadPems(credentials));
  if (!pems.ca.empty()) return grpc::SslCredentials({pems.ca, pems.key, pems.cert});
  if (pems.cert.empty()) return grpc::InsecureChannelCredentials();
  return InvalidArgument("a client certificate needs the CA that signs the server's too");
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(
    const Credentials& credentials) {
  ASSIGN_OR_RETURN(const Pems pems, ReadPems(credentials));
  if (pems.cert.empty()) {
    if (pems.ca.empty()) return grpc::InsecureServerCredentials();
    return InvalidArgument("mutual TLS needs the server's own certificate and key too");
  }
  KeepGrpcAlive();
  if (!GrpcAcceptsPems(pems)) {
    return Unavailable("cannot listen with TLS: the key in ", credentials.key_file,
                       " does not fit its certificate in ", credentials.cert_file,
                       ", or a file is damaged");
  }
  namespace tls = grpc::experimental;
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      credentials.key_file, credentials.cert_file, credentials.ca_file,
      /*refresh_interval_sec=*/1));
  options.watch_identity_key_cert_pairs();
  if (!pems.ca.empty()) options.watch_root_certs();
  options.set_cert_request_type(ClientCertificateRule(pems));
  return tls::TlsServerCredentials(options);
}

std::shared_ptr<grpc::Channel> NewGrpcConnection(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials,
    const std::string& peer) {
  KeepGrpcAlive();
  grpc::ChannelArguments arguments;
  for (const Setting& setting : kSharedSettings) arguments.SetInt(setting.name, setting.value);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  if (!peer.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address);
  return grpc::CreateCustomChannel("dns:///" + (peer.empty() ? address : peer), credentials,
                                   arguments);
}

void ConfigureServer(grpc::ServerBuilder& builder, absl::Duration ping_timeout) {
  KeepGrpcAlive();
  for (const Setting& setting : kSharedSettings) {
    builder.AddChannelArgument(setting.name, setting.value);
  }
  builder.SetMaxReceiveMessageSize(INT_MAX);
  // The server unpacks messages itself, within its memory limit.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 1000);
  builder.AddChannelArgument(
      GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
      static_cast<int>(std::min<int64_t>(absl::ToInt64Milliseconds(ping_timeout), INT_MAX)));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // gRPC gives each open reflection stream a thread.
  constexpr int kMostGrpcThreads = 32;
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostGrpcThreads));
}

}  // namespace sluice
