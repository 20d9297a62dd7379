#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/sluice.pb.h"
#include "sluice/client.h"

namespace sluice {

// Each server's own account of the job, in the order of the client's list. In a cluster, it is each
// partition's.
absl::StatusOr<std::vector<v1::ServerStatus>> FetchStatus(Client& client);
// Where the one with that index is now.
std::string AddressOfServer(Client& client, size_t index);

// A tool's connection to one server, which works whether or not the job's others do.
class ServerContact {
 public:
  // One for each of `options.servers`. Connects to none yet.
  static absl::StatusOr<std::vector<ServerContact>> ForEach(const ClientOptions& options);

  const std::string& address() const { return options_.servers[0]; }

  // Connects first if this is the first request, or the last one failed.
  absl::StatusOr<v1::Response> Ask(const v1::Request& request);

 private:
  explicit ServerContact(ClientOptions options) : options_(std::move(options)) {}

  ClientOptions options_;
  std::optional<Client> client_;
};

}  // namespace sluice
