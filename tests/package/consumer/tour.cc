// Passes one tensor through every part of the installed library, and prints what comes out.

#include <sluice/client.h>
#include <sluice/communicator.h>
#include <sluice/executor.h>
#include <sluice/fluid_client.h>
#include <sluice/job.h>
#include <sluice/serde.h>
#include <sluice/server.h>

#include <cstdlib>
#include <iostream>

namespace {

using sluice::LoDTensor;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::_Exit(1);
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

sluice::Variable ThroughServer(const sluice::Variable& value) {
  const sluice::Server server = Checked(sluice::Server::Start({}));
  sluice::Client client = Checked(sluice::Client::Connect({.servers = {server.address()}}));
  Check(client.Put({{"x", value}}).Wait());
  return Checked(Checked(sluice::FluidClient::Create({.server = server.address()})).Get("x"));
}

sluice::Variable ThroughMessage(const sluice::Variable& value) {
  return Checked(sluice::Decode(Checked(sluice::Encode({.name = "x"}, value)))).value.value();
}

sluice::Variable ThroughRing(const sluice::Variable& value) {
  const sluice::Job alone = Checked(sluice::FindJob({.rank = 0, .world = 1}));
  auto ring = Checked(sluice::Communicator::Create(sluice::CommunicatorOptions::For(alone)));
  Check(ring.AllReduce(std::get<LoDTensor>(value)));
  return value;
}

sluice::Variable Doubled(const sluice::Variable& value) {
  const auto twice = [](sluice::OpContext& op) {
    for (float& element : std::get<LoDTensor>(op.input(0)).span<float>()) element *= 2;
    return absl::OkStatus();
  };
  auto executor = Checked(sluice::ParallelExecutor::Create(
      {.places = {sluice::Place::Host()}, .program = {{"twice", {"x"}, {"x"}, twice}}}));
  return Checked(executor.Run({{.variables = {{"x", value}}}}, {"x"}))[0][0];
}

}  // namespace

int main() {
  const sluice::Variable result =
      Doubled(ThroughRing(ThroughMessage(ThroughServer(LoDTensor::FromVector<float>({1, 2, 3})))));
  for (const float element : std::get<LoDTensor>(result).span<float>()) std::cout << element << ' ';
}
