#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "sluice/client.h"
#include "sluice/server.h"
#include "tests/support/testing.h"

namespace sluice::test {

// Servers inside the test's process, on free loopback ports.
class Cluster {
 public:
  explicit Cluster(int servers, const ServerOptions& options = {}) {
    for (int i = 0; i < servers; ++i) {
      addresses_.push_back(servers_.emplace_back(Must(Server::Start(options))).address());
    }
  }

  Server& server(int index) { return servers_[index]; }
  const std::vector<std::string>& addresses() const { return addresses_; }

  Client Connect(ClientOptions options = {}) const {
    options.servers = addresses_;
    return Must(Client::Connect(std::move(options)));
  }

 private:
  std::deque<Server> servers_;
  std::vector<std::string> addresses_;
};

inline absl::StatusOr<Variable> GetOne(Client& client, const std::string& name,
                                       const GetOptions& options = {}) {
  const Scope scope;
  RETURN_IF_ERROR(client.Get({name}, scope, options).Wait());
  return scope.Find(name);
}

inline std::vector<float> GetFloats(Client& client, const std::string& name) {
  return ToFloats(std::get<LoDTensor>(Must(GetOne(client, name))));
}

// Polls for what sends no event, such as another process's memory use.
template <typename Condition>
bool Eventually(const Condition& condition) {
  for (const absl::Time end = absl::Now() + absl::Seconds(60); absl::Now() < end;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return false;
}

}  // namespace sluice::test
