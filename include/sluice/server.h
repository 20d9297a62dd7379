#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/options.h"

namespace sluice {

struct ServerOptions {
  // Port 0 picks a free one.
  std::string listen = "127.0.0.1:0";
  // 0 makes a plain variable store.
  int trainers = 0;
  Mode mode = Mode::kSync;
  // kSsp: how many steps a trainer may lead the slowest.
  int staleness = 4;
  // kGeo: local steps between exchanges.
  int geo_steps = 8;
  // How long a step waits for a trainer that is alive.
  absl::Duration step_timeout = absl::Seconds(600);
  // How long a trainer may be silent before it counts as dead.
  absl::Duration heartbeat_timeout = absl::Seconds(30);
  // 0 chooses by the number of cores.
  int threads = 0;
  // For all that the server holds, including calls and network buffers. 0 is 80% of the memory
  // that the machine or this process's cgroup allows.
  uint64_t max_memory_bytes = 0;
  // The folder, shared by a job's servers, that checkpoints go to and are restored from. No
  // request can name a path outside it. Empty turns checkpoints off.
  std::string checkpoint_dir;
  // Steps between checkpoints; for a plain store, changes. With 0, they are taken only on request,
  // at Stop, and when the job ends.
  uint64_t checkpoint_every = 0;
  // How many complete checkpoints stay on disk.
  int checkpoint_keep = 3;
  // Where this server stands in its clients' list. With a count of 0 it learns that from them, and
  // restores its share of a checkpoint only then.
  int server_index = 0;
  int server_count = 0;
  // HOST:PORT for Prometheus metrics over HTTP. It asks for no token. Empty serves none.
  std::string metrics_listen;
  // Where traces go that clients start with Fluid's profile field. Empty ignores the field.
  std::string trace_dir;
  // With a token, every client must present it, or `read_token` to read only.
  Credentials credentials;
  std::string read_token;
  // Allows listening beyond loopback with neither a token nor mutual TLS.
  bool insecure = false;
  bool shared_memory = true;
  // A TOML file of variables and tables to hold from the start.
  std::string config_file;
  // With no trainers, the server only answers reads, from the newest checkpoint in
  // `checkpoint_dir`. It moves to each newer one, and never writes there. With trainers, it saves
  // when the job ends, for whoever then keeps it running.
  bool serve = false;
  // Makes the server one of a cluster, whose servers can fail, come and go while the job runs. It
  // is where their map is kept: a folder that they share, or etcd://HOST:PORT/PREFIX. The options
  // below need it.
  std::string cluster;
  // 1 keeps a copy of everything on a second server.
  int backups = 0;
  // How many pieces the job is cut into, which is the most servers that it can ever have. 0 chooses
  // at least 12, and three for each of the `server_count` that the cluster begins with.
  int partitions = 0;
  // HOST:PORT at which clients and the other servers reach this one. By default that is `listen`,
  // with this host's name in place of a wildcard.
  std::string advertise;
  // How long a server may be silent before its backups take over.
  absl::Duration failover_timeout = absl::Seconds(1);
  // With TLS, who signs the other servers' certificates. By default that is `credentials.ca_file`,
  // and without one they must have this server's own certificate.
  std::string peer_ca_file;
  // The TLS files for etcd. By default they are those for the other servers.
  Credentials etcd_credentials;
};

// A parameter server inside this process. Thread-safe.
class Server {
 public:
  // Returns once the server accepts calls.
  static absl::StatusOr<Server> Start(ServerOptions options);

  Server(Server&&) noexcept;
  Server& operator=(Server&&) noexcept;
  // Stops the server.
  ~Server();

  int port() const;
  // HOST:PORT with the port that was bound.
  std::string address() const;
  // The port that was bound for `metrics_listen`, or 0.
  int metrics_port() const;

  // Returns whether the job has ended: every trainer finished and left, or the job failed.
  bool WaitForJob(absl::Duration timeout);

  // The job's error, if it has failed.
  absl::Status JobStatus() const;

  // Refuses new calls, fails those that only wait, and lets transfers finish for up to `grace`.
  // Then takes a checkpoint, if anything changed. Returns the job's error, or the checkpoint's.
  absl::Status Stop(absl::Duration grace = absl::Seconds(10));

 private:
  struct State;

  explicit Server(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Keeps glibc from returning gRPC's read buffers to the kernel after every message, which about
// doubles the speed of large transfers. It changes the whole process, so the library never calls
// it: call it at the start of main().
void TuneProcessForTransfers();

}  // namespace sluice
