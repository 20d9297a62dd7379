#include <grpcpp/ext/proto_server_reflection_plugin.h>

#include <climits>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "cmd/flags/command.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/flags/stop_signals.h"
#include "cmd/pserver/heap_trimmer.h"
#include "core/endpoint.h"
#include "core/file.h"
#include "core/log.h"
#include "core/loopback.h"
#include "core/text.h"
#include "core/token.h"
#include "proto/health.pb.h"
#include "proto/send_recv.pb.h"
#include "sluice/server.h"

namespace sluice {
namespace {

// Writes the file under another name and renames it, so that a process that polls for it never sees
// it half written.
absl::Status WritePortFile(const std::string& path, int port) {
  const std::string partial = path + ".partial";
  std::ofstream file(partial);
  file << port << '\n';
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(partial, path, error);
  return file && !error ? absl::OkStatus() : InvalidArgument("cannot write the port to ", path);
}

// A Kubernetes StatefulSet names its pods NAME-0, NAME-1 and so on.
absl::StatusOr<int> ParseServerIndex(const std::string& text) {
  const size_t dash = text.rfind('-');
  const bool named = dash != std::string::npos && dash > 0;
  const auto index = ParseIntegerFlag(named ? text.substr(dash + 1) : text, 0, INT_MAX);
  if (index.ok()) return static_cast<int>(*index);
  return InvalidArgument(Quote(text), " is neither a number from 0 nor a name such as pserver-0");
}

void LogMetricsAddress(const std::string& listen, int port) {
  const std::string host = ParseHostPort(listen)->host;
  LogInfo(Cat("metrics at http://", HostPort{host, port}.ToString(), "/metrics",
              IsLoopbackHost(host) ? "" : ", which anyone who can reach it may read"));
}

class Pserver : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.listen = kDefaultListen;
    flags.Add("--listen", &options_.listen, "Where to serve; port 0 picks a free one");
    flags.Add("--port-file", &port_file_, "Receives the port once the server is ready");
    flags.Add("--trainers", &options_.trainers, "Trainers in the job; 0 is a plain store")
        .AtLeast(0);
    AddModeFlag(flags, &options_.mode);
    flags.Add("--config", &options_.config_file, "TOML file of variables, tables and optimizers")
        .Takes("FILE");
    flags.Add("--staleness", &options_.staleness, "ssp: steps that a trainer may lead the slowest");
    flags.Add("--geo-steps", &options_.geo_steps, "geo: local steps between exchanges");
    flags.Add("--step-timeout", &options_.step_timeout, "How long to wait for a slow trainer");
    flags.Add("--heartbeat-timeout", &options_.heartbeat_timeout,
              "How long a trainer may be silent before it counts as dead");
    flags.Add("--drain-timeout", &drain_timeout_, "How long transfers may go on after SIGTERM");
    flags.Add("--threads", &options_.threads,
              "For the network, and as many for each kind of work; 0 chooses by the cores");
    flags.Bytes("--max-memory", &options_.max_memory_bytes,
                "Limit for all that the server holds; 0 is 80% of the machine or cgroup");
    flags.Add("--shared-memory", &options_.shared_memory, "Use it for clients on this host");
    flags.Add("--checkpoint-dir", &options_.checkpoint_dir,
              "Folder, shared by the job's servers, to save to and restore from");
    flags.Add("--checkpoint-every", &options_.checkpoint_every,
              "Steps between checkpoints; for a plain store, changes");
    flags.Add("--checkpoint-keep", &options_.checkpoint_keep, "Checkpoints to keep").AtLeast(1);
    flags.Add("--serve", &options_.serve,
              "Answer reads from the newest checkpoint; with --trainers, outlive the job");
    flags.Custom("--server-index", "N", "0",
                 "This server's place in the list, from 0, or a pod's name that ends in -N",
                 [this](const Flag&, const std::string& text) -> absl::Status {
                   ASSIGN_OR_RETURN(options_.server_index, ParseServerIndex(text));
                   return absl::OkStatus();
                 });
    flags
        .Add("--server-count", &options_.server_count,
             "Servers in the job; 0 learns both from the clients")
        .AtLeast(0);
    DefineCluster(flags);
    flags.Add("--metrics-listen", &options_.metrics_listen,
              "Where to serve Prometheus metrics, over HTTP and with no token");
    flags.Add("--trace-dir", &options_.trace_dir, "Lets Fluid's profile field write traces here");
    AddCredentialFlags(flags, &options_.credentials);
    flags.Add("--read-token-file", &read_token_file_, "Holds a second token, which may only read");
    flags.Add("--insecure", &options_.insecure, "Listen beyond loopback without credentials");
  }

  absl::Status Run(FlagSet& flags) override {
    if (options_.trainers == 0 && flags.Given("--mode")) {
      return InvalidArgument("--mode needs --trainers");
    }
    if (flags.Given("--staleness") && options_.mode != Mode::kSsp) {
      return InvalidArgument("--staleness needs --mode ssp");
    }
    if (flags.Given("--geo-steps") && options_.mode != Mode::kGeo) {
      return InvalidArgument("--geo-steps needs --mode geo");
    }
    if (flags.Given("--failover-timeout") && options_.cluster.empty()) {
      return InvalidArgument("--failover-timeout needs --cluster");
    }
    if (options_.credentials.token.empty()) {
      ASSIGN_OR_RETURN(options_.credentials.token, TokenFromEnvironment());
    }
    if (!read_token_file_.empty()) {
      ASSIGN_OR_RETURN(options_.read_token, ReadTokenFile(read_token_file_));
    }
    const StopSignals stop;
    // With SIGXFSZ ignored, a limit on file size fails the save instead of killing the server.
    std::signal(SIGXFSZ, SIG_IGN);
    // The reader of the log may go away.
    std::signal(SIGPIPE, SIG_IGN);
    // Each client takes a descriptor for every lane.
    RaiseLimitOnFiles();
    TuneProcessForTransfers();
    HeapTrimmer trimmer(options_.max_memory_bytes);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    // gRPC reflection serves these schemas, and nothing else refers to them, so this keeps the
    // linker from dropping them.
    std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
    std::ignore = sendrecv::VariableMessage::descriptor();

    ASSIGN_OR_RETURN(Server server, Server::Start(options_));
    if (server.metrics_port() != 0)
      LogMetricsAddress(options_.metrics_listen, server.metrics_port());
    LogInfo("listening on " + server.address());
    if (!port_file_.empty()) RETURN_IF_ERROR(WritePortFile(port_file_, server.port()));
    bool stopped = false;
    while (!stopped && !server.WaitForJob(trimmer.Check()))
      stopped = stop.Wait(absl::ZeroDuration());
    if (!stopped && options_.serve && server.JobStatus().ok()) {
      LogInfo("the job has ended; serving until a signal comes");
      while (!stopped) stopped = stop.Wait(trimmer.Check());
    }
    if (stopped) LogInfo("stopping on a signal");
    return server.Stop(drain_timeout_);
  }

 private:
  void DefineCluster(FlagSet& flags) {
    flags
        .Add("--cluster", &options_.cluster,
             "Where the job's servers keep their map; lets them fail, come and go")
        .Takes("DIR|etcd://HOST:PORT/PREFIX");
    flags.Add("--backups", &options_.backups, "1 keeps a copy of everything on a second server")
        .AtLeast(0);
    flags
        .Add("--partitions", &options_.partitions,
             "The most servers that a new cluster can grow to; 0 chooses")
        .AtLeast(0);
    flags
        .Add("--advertise", &options_.advertise,
             "Where others reach this server (default: --listen, or the host's name)")
        .Takes("HOST:PORT");
    flags.Add("--failover-timeout", &options_.failover_timeout,
              "How long a server may be silent before its backups take over");
    flags
        .Add("--peer-ca", &options_.peer_ca_file,
             "Signs the other servers' certificates (default: --tls-ca, or else --tls-cert)")
        .Takes("FILE");
    Credentials& etcd = options_.etcd_credentials;
    flags.Add("--etcd-ca", &etcd.ca_file, "Signs etcd's certificate (default: as for the servers)")
        .Takes("FILE");
    flags.Add("--etcd-cert", &etcd.cert_file, "This server's certificate for etcd").Takes("FILE");
    flags.Add("--etcd-key", &etcd.key_file, "The key of that").Takes("FILE");
  }

  ServerOptions options_;
  std::string port_file_;
  std::string read_token_file_;
  absl::Duration drain_timeout_ = absl::Seconds(10);
};

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  return sluice::RunProgram({"pserver", "Stores variables and applies gradients for a job.",
                             std::make_shared<sluice::Pserver>()},
                            argc, argv);
}
