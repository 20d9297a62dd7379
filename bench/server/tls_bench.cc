// What TLS costs: the same calls over sockets to a plain server and to one with TLS, taking turns.
//
//   build/bin/tls_bench

#include <iomanip>
#include <iostream>

#include "bench/suite/race.h"
#include "core/status.h"
#include "sluice/server.h"
#include "tests/client/pserver.h"

namespace sluice {
namespace {

struct TlsCase {
  const char* name;
  int64_t bytes;
  bool puts;
  int repeats;
};

absl::Status RaceOn(const TlsCase& one, Client& plain, Client& encrypted) {
  const LoDTensor tensor = test::Pattern(DType::kUInt8, {one.bytes});
  const Scope scope;
  scope.Set("w", tensor);
  const auto work = [&](Client& client) {
    return one.puts ? client.Put({{"w", tensor}}).Wait()
                    : client.Get({"w"}, scope, {.in_place = true}).Wait();
  };
  for (Client* client : {&plain, &encrypted}) RETURN_IF_ERROR(client->Put({{"w", tensor}}).Wait());
  ASSIGN_OR_RETURN(const bench::Result result,
                   bench::Race(5, {{"", [&] { return work(encrypted); }, one.repeats},
                                   {"plain", [&] { return work(plain); }, one.repeats}}));
  const double baseline = result.baselines.at("plain");
  std::cout << std::setprecision(3) << one.name << ": plain " << baseline * 1e3 << " ms, TLS "
            << result.seconds * 1e3 << " ms, " << result.seconds / baseline << "x\n";
  return absl::OkStatus();
}

absl::Status CompareTlsWithPlain() {
  const test::TempDir folder;
  const std::string cert = folder / "cert.pem";
  const std::string key = folder / "key.pem";
  const test::Finished made = test::RunProcess(
      {"openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=s", "-addext",
       "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert});
  if (made.status != 0) return Internal("openssl made no certificate: ", made.err);
  const test::PserverProcess plain_server;
  const test::PserverProcess tls_server({"--tls-cert", cert, "--tls-key", key});
  ASSIGN_OR_RETURN(Client plain,
                   Client::Connect({.servers = {plain_server.address()}, .shared_memory = false}));
  ASSIGN_OR_RETURN(Client encrypted, Client::Connect({.servers = {tls_server.address()},
                                                      .credentials = {.ca_file = cert},
                                                      .shared_memory = false}));
  for (const TlsCase& one :
       {TlsCase{"put 64 MiB", 64 * kMiB, true, 3}, TlsCase{"get 64 MiB", 64 * kMiB, false, 3},
        TlsCase{"get 1 KiB", kKiB, false, 500}}) {
    RETURN_IF_ERROR(RaceOn(one, plain, encrypted));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main() {
  sluice::TuneProcessForTransfers();
  const absl::Status status = sluice::CompareTlsWithPlain();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
