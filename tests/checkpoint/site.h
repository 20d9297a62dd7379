#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/status.h"
#include "tests/support/cluster.h"
#include "tests/support/process.h"

namespace sluice::test {

inline std::set<std::string> PartsIn(const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name[0] != '.') names.insert(name);
  }
  return names;
}

inline void FlipByte(const std::string& path, size_t offset) {
  std::string bytes = ReadFile(path);
  bytes[offset] ^= 0x10;
  WriteFile(path, bytes);
}

// Servers that share a checkpoint folder, and can stop and start again on their ports.
class Site {
 public:
  Site(const TempDir& folder, int servers, ServerOptions options = {})
      : options_(std::move(options)), servers_(servers), addresses_(servers, "127.0.0.1:0") {
    options_.checkpoint_dir = folder.path();
    for (int i = 0; i < servers; ++i) Start(i);
  }

  void Start(int index) {
    ServerOptions options = options_;
    options.listen = addresses_[index];
    if (options.server_count != 0) options.server_index = index;
    addresses_[index] = servers_[index].emplace(Must(Server::Start(options))).address();
  }
  absl::Status Stop(int index, absl::Duration grace = absl::Seconds(2)) {
    return std::exchange(servers_[index], std::nullopt)->Stop(grace);
  }
  // Stops the server, and undoes the save that it makes then.
  void Crash(int index) {
    const TempDir before;
    const std::string own = Cat("-server", index, "of");
    const std::filesystem::path folder = options_.checkpoint_dir;
    for (const std::string& name : PartsIn(folder)) {
      std::error_code pruned;
      std::filesystem::copy(folder / name, before / name, pruned);
    }
    Stop(index, absl::ZeroDuration()).IgnoreError();
    for (const std::string& name : PartsIn(folder)) {
      if (name.find(own) != std::string::npos) std::filesystem::remove(folder / name);
    }
    for (const std::string& name : PartsIn(before.path())) {
      if (name.find(own) != std::string::npos) std::filesystem::copy(before / name, folder / name);
    }
  }

  Server& server(int index) { return *servers_[index]; }
  const std::vector<std::string>& addresses() const { return addresses_; }
  absl::StatusOr<Client> TryConnect(ClientOptions options = {}) const {
    options.servers = addresses_;
    options.split_bytes = 64;
    return Client::Connect(std::move(options));
  }
  Client Connect(ClientOptions options = {}) const { return Must(TryConnect(std::move(options))); }

 private:
  ServerOptions options_;
  std::vector<std::optional<Server>> servers_;
  std::vector<std::string> addresses_;
};

}  // namespace sluice::test
