#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "bench/suite/protobuf_baseline.h"
#include "bench/suite/race.h"
#include "bench/suite/tcp_baseline.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "params/dense.h"

namespace sluice::bench {
namespace {

enum class Way { kPut, kGet };
enum class Path { kTcp, kGrpc, kSharedMemory };

constexpr std::array kSocketCounts = {1, 2, 4, 8};

int Rounds(const Setting& setting) { return setting.quick ? 3 : 9; }

absl::StatusOr<Client> ConnectTo(const Setting& setting, Path path) {
  ClientOptions options = setting.client;
  options.servers = {setting.peer.sluice().ToString()};
  options.rank = 0;
  options.credentials.token = setting.peer.token();
  options.shared_memory = path == Path::kSharedMemory;
  options.data_sockets = path != Path::kGrpc;
  return Client::Connect(std::move(options));
}

// Small whole numbers, so that sums of them are exact.
absl::StatusOr<LoDTensor> Sample(Dims dims, Place place = Place::Host()) {
  ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::Allocate(DType::kFloat32, std::move(dims)));
  const std::span<float> values = tensor.span<float>();
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(Mix(i) % 251);
  return place.is_cuda() ? tensor.CopyTo(place) : tensor;
}

Dims FloatsOf(size_t bytes) { return {static_cast<int64_t>(bytes / sizeof(float))}; }

// Checks that `actual` is `scale` times `expected`, and clears it for the next check.
absl::Status Verify(const LoDTensor& actual, const LoDTensor& expected, float scale = 1) {
  ASSIGN_OR_RETURN(const LoDTensor a, actual.CopyTo(Place::Host()));
  ASSIGN_OR_RETURN(const LoDTensor b, expected.CopyTo(Place::Host()));
  const std::span<float> values = a.span<float>();
  if (!std::equal(values.begin(), values.end(), b.span<float>().begin(), b.span<float>().end(),
                  [&](float x, float y) { return x == scale * y; })) {
    return DataLoss("a result is wrong");
  }
  std::fill(values.begin(), values.end(), 0);
  return CopySettledBytes(actual.buffer(), a.buffer());
}

// One way of moving a tensor to the peer and back.
struct Carrier {
  std::string name;
  Work put;
  Work get;
  int repeats;
  // What `get` fills, if that is not the case's own tensor.
  std::optional<LoDTensor> received;
};

absl::Status AddTcpCarriers(const Setting& setting, const LoDTensor& sent,
                            const LoDTensor& received, std::vector<Carrier>& carriers) {
  for (const int sockets : kSocketCounts) {
    ASSIGN_OR_RETURN(const std::shared_ptr<TcpClient> tcp,
                     TcpClient::Connect(setting.peer.tcp(), sockets));
    carriers.push_back(
        {Cat("tcp_", sockets), [tcp, sent] { return tcp->Exchange(sent.buffer(), {}); },
         [tcp, received] { return tcp->Exchange({}, received.buffer()); }, 3, received});
  }
  return absl::OkStatus();
}

// Takes the baselines that are `prefix` and a number of sockets out of the result.
double BestOfSeveralSockets(Result& result, const std::string& prefix) {
  double best = INFINITY;
  for (const int sockets : kSocketCounts)
    best = std::min(best, result.baselines.extract(Cat(prefix, sockets)).mapped());
  return best;
}

absl::StatusOr<Result> Transfer(const Setting& setting, Way way, size_t bytes, Place place,
                                Path path) {
  ASSIGN_OR_RETURN(const LoDTensor sent, Sample(FloatsOf(bytes), place));
  ASSIGN_OR_RETURN(const LoDTensor received, LoDTensor::Zeros(DType::kFloat32, sent.dims(), place));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, path));
  const Scope scope;
  scope.Set("tensor", received);
  std::vector<Carrier> carriers = {
      {"",
       [&] {
         return client.Put({{"tensor", sent}}).Wait();
       },
       [&] { return client.Get({"tensor"}, scope, {.in_place = true}).Wait(); }, 5}};
  ProtobufClient protobuf(setting.peer.protobuf().ToString());
  if (path != Path::kSharedMemory) {
    carriers.push_back({"protobuf", [&] { return protobuf.Put("tensor", sent.buffer()); },
                        [&] { return protobuf.Get("tensor", received.buffer()); }, 1});
  } else {
    ASSIGN_OR_RETURN(const Buffer pinned, Buffer::Allocate(bytes, Place::Pinned()));
    carriers.push_back({"pinned_copy", [=] { return CopySettledBytes(pinned, sent.buffer()); },
                        [=] { return CopySettledBytes(received.buffer(), pinned); }, 5});
  }
  // Raw sockets carry host memory, also beside a GPU's tensor.
  if (path != Path::kSharedMemory) {
    ASSIGN_OR_RETURN(const LoDTensor from, place.is_cuda() ? Sample(sent.dims()) : sent);
    ASSIGN_OR_RETURN(const LoDTensor to,
                     place.is_cuda() ? LoDTensor::Zeros(DType::kFloat32, sent.dims()) : received);
    RETURN_IF_ERROR(AddTcpCarriers(setting, from, to, carriers));
  }

  std::vector<Contender> contenders;
  for (const Carrier& carrier : carriers) {
    if (way == Way::kGet) RETURN_IF_ERROR(carrier.put());
    contenders.push_back(
        {carrier.name, way == Way::kPut ? carrier.put : carrier.get, carrier.repeats});
  }
  contenders.front().server = &setting.peer;
  ASSIGN_OR_RETURN(Result result, Race(Rounds(setting), contenders));
  for (const Carrier& carrier : carriers) {
    RETURN_IF_ERROR(carrier.get());
    RETURN_IF_ERROR(Verify(carrier.received.value_or(received), sent));
  }
  if (result.baselines.contains("tcp_1")) {
    const double one = result.baselines["tcp_1"];
    result.baselines["tcp_n"] = BestOfSeveralSockets(result, "tcp_");
    result.baselines["tcp_1"] = one;
  }
  result.bytes = bytes;
  return result;
}

absl::StatusOr<Result> PushPull(const Setting& setting, Path path) {
  const std::string name = Cat("weights", static_cast<int>(path));
  ASSIGN_OR_RETURN(const LoDTensor gradient, Sample(FloatsOf(64 * kMiB)));
  ASSIGN_OR_RETURN(const LoDTensor weights, LoDTensor::Zeros(DType::kFloat32, gradient.dims()));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, path));
  ASSIGN_OR_RETURN(const auto tcp, TcpClient::Connect(setting.peer.tcp(), 1));
  RETURN_IF_ERROR(client.Declare(name, weights, Sgd{.lr = kRate}));
  const Scope scope;
  scope.Set(name, weights);
  float steps = 0;
  const Work step = [&] {
    ++steps;
    return client.PushPull({{name, gradient}}, scope, {.in_place = true}).Wait();
  };
  const Work both_ways = [&] { return tcp->Exchange(gradient.buffer(), weights.buffer()); };
  std::vector<Contender> contenders = {{"tcp_1", both_ways, 3}};
  ASSIGN_OR_RETURN(const LoDTensor streamed, LoDTensor::Zeros(DType::kFloat32, gradient.dims()));
  float raw_steps = 0;
  for (const int sockets : kSocketCounts) {
    ASSIGN_OR_RETURN(const std::shared_ptr<TcpClient> raw,
                     TcpClient::Connect(setting.peer.tcp(), sockets));
    const Work raw_step = [&, raw, sockets] {
      raw_steps += sockets == kSocketCounts.back() ? 1 : 0;
      return raw->Step(gradient.buffer(), streamed.buffer());
    };
    contenders.push_back({Cat("streamed_", sockets), raw_step, 3});
  }
  contenders.push_back({"", step, 5, &setting.peer});
  ASSIGN_OR_RETURN(Result result, Race(Rounds(setting), contenders));
  result.baselines["tcp_streamed"] = BestOfSeveralSockets(result, "streamed_");
  RETURN_IF_ERROR(Verify(streamed, gradient, -kRate * raw_steps));
  RETURN_IF_ERROR(Verify(weights, gradient, -kRate * steps));
  result.bytes = 2 * gradient.buffer().size();
  return result;
}

absl::StatusOr<Result> Small(const Setting& setting) {
  ASSIGN_OR_RETURN(const LoDTensor tensor, Sample(FloatsOf(kKiB)));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, Path::kTcp));
  ASSIGN_OR_RETURN(const auto tcp, TcpClient::Connect(setting.peer.tcp(), 1));
  ProtobufClient protobuf(setting.peer.protobuf().ToString());
  const Work put = [&] { return client.Put({{"small", tensor}}).Wait(); };
  std::vector<double> times;
  ASSIGN_OR_RETURN(Result result,
                   Race(3 * Rounds(setting),
                        {{"", put, 500, &setting.peer},
                         {"tcp_1", [&] { return tcp->Exchange(tensor.buffer(), {}); }, 500},
                         {"protobuf", [&] { return protobuf.Put("small", tensor.buffer()); }, 100}},
                        &times));
  result.notes["p99_seconds"] = times[times.size() * 99 / 100];
  absl::SleepFor(absl::Seconds(2));
  ASSIGN_OR_RETURN(result.notes["after_idle_seconds"], SecondsOf(put));
  const Scope scope;
  RETURN_IF_ERROR(client.Get({"small"}, scope).Wait());
  RETURN_IF_ERROR(Verify(*scope.Get<LoDTensor>("small"), tensor));
  return result;
}

// The small puts come from the client that sends the large ones, a millisecond apart.
absl::StatusOr<Result> SmallBesideBulk(const Setting& setting) {
  ASSIGN_OR_RETURN(const LoDTensor small, Sample(FloatsOf(kKiB)));
  ASSIGN_OR_RETURN(const LoDTensor large, Sample(FloatsOf(64 * kMiB)));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, Path::kTcp));
  std::atomic<bool> done = false;
  absl::Status bulk = client.Put({{"tensor", large}}).Wait();
  std::thread beside([&] {
    while (bulk.ok() && !done) bulk = client.Put({{"tensor", large}}).Wait();
  });
  std::vector<double> times;
  absl::Status status;
  while (status.ok() && std::ssize(times) < 300 * Rounds(setting)) {
    absl::SleepFor(absl::Milliseconds(1));
    const auto seconds = SecondsOf([&] { return client.Put({{"small", small}}).Wait(); });
    status = seconds.status();
    times.push_back(seconds.value_or(0));
  }
  done = true;
  beside.join();
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(bulk);
  const Scope scope;
  RETURN_IF_ERROR(client.Get({"small", "tensor"}, scope).Wait());
  RETURN_IF_ERROR(Verify(*scope.Get<LoDTensor>("small"), small));
  RETURN_IF_ERROR(Verify(*scope.Get<LoDTensor>("tensor"), large));
  std::ranges::sort(times);
  return Result{.seconds = times[times.size() / 2],
                .notes = {{"p99_seconds", times[times.size() * 99 / 100]}}};
}

absl::StatusOr<Result> ManySmall(const Setting& setting) {
  constexpr int kVariables = 1000;
  ASSIGN_OR_RETURN(const LoDTensor all, Sample({kVariables, 1024}));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, Path::kTcp));
  ProtobufClient protobuf(setting.peer.protobuf().ToString());
  std::vector<NamedVariable> variables;
  std::vector<std::string> names;
  variables.reserve(kVariables);
  for (int i = 0; i < kVariables; ++i) {
    variables.push_back({names.emplace_back(Cat("layer", i, ".w")), SliceRows(all, i, i + 1)});
  }
  const Work one_each = [&] {
    for (const NamedVariable& variable : variables) {
      RETURN_IF_ERROR(protobuf.Put(variable.name, std::get<LoDTensor>(variable.value).buffer()));
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(
      Result result,
      Race(Rounds(setting), {{"", [&] { return client.Put(variables).Wait(); }, 20, &setting.peer},
                             {"protobuf", one_each}}));
  const Scope scope;
  RETURN_IF_ERROR(client.Get(names, scope).Wait());
  for (int i = 0; i < kVariables; ++i) {
    RETURN_IF_ERROR(Verify(*scope.Get<LoDTensor>(names[i]), SliceRows(all, i, i + 1)));
  }
  result.bytes = all.buffer().size();
  return result;
}

absl::StatusOr<Result> SparsePullPush(const Setting& setting) {
  constexpr int64_t kBatch = 65536;
  constexpr int64_t kBatches = 4'000'000 / kBatch + 1;
  // Sparse 64-bit ids, as hashed features are. They are used in another order than they were added.
  std::vector<int64_t> list(kBatches * kBatch);
  for (size_t i = 0; i < list.size(); ++i) list[i] = static_cast<int64_t>(Mix(~i));
  const LoDTensor added = LoDTensor::FromVector(list);
  std::shuffle(list.begin(), list.end(), std::mt19937_64(1));
  const LoDTensor used = LoDTensor::FromVector(std::move(list));
  auto batch = [](const LoDTensor& ids, int64_t n) {
    return SliceRows(ids, n % kBatches * kBatch, (n % kBatches + 1) * kBatch);
  };

  ASSIGN_OR_RETURN(const LoDTensor gradient, Sample({kBatch, kRowWidth}));
  ASSIGN_OR_RETURN(const LoDTensor rows, LoDTensor::Zeros(DType::kFloat32, gradient.dims()));
  ASSIGN_OR_RETURN(Client client, ConnectTo(setting, Path::kTcp));
  RETURN_IF_ERROR(client.DeclareTable(
      "table", {.width = kRowWidth, .optimizer = Sgd{.lr = kRate}, .init_scale = 0}));
  ProtobufClient protobuf(setting.peer.protobuf().ToString());
  const Scope scope;
  scope.Set("rows", rows);
  auto pull = [&](const LoDTensor& ids) {
    return client.Pull({.rows = {{"table", ids, "rows"}}}, scope, {.in_place = true}).Wait();
  };
  for (int64_t n = 0; n < kBatches; ++n) {
    RETURN_IF_ERROR(pull(batch(added, n)));
    RETURN_IF_ERROR(protobuf.PullRows(batch(added, n).buffer(), rows.buffer()));
  }
  int64_t own_steps = 0;
  int64_t their_steps = 0;
  const Work own = [&] {
    const LoDTensor ids = batch(used, own_steps++);
    RETURN_IF_ERROR(pull(ids));
    return client.Push({{"table", *SelectedRows::Wrap(ids.buffer(), 0, gradient)}}).Wait();
  };
  const Work theirs = [&] {
    const LoDTensor ids = batch(used, their_steps++);
    RETURN_IF_ERROR(protobuf.PullRows(ids.buffer(), rows.buffer()));
    return protobuf.PushRows(ids.buffer(), gradient.buffer());
  };
  ASSIGN_OR_RETURN(Result result,
                   Race(Rounds(setting), {{"", own, 10, &setting.peer}, {"protobuf", theirs, 10}}));
  const int64_t pushes_to_first = (own_steps + kBatches - 1) / kBatches;
  RETURN_IF_ERROR(pull(batch(used, 0)));
  RETURN_IF_ERROR(Verify(rows, gradient, -kRate * pushes_to_first));
  RETURN_IF_ERROR(protobuf.PullRows(batch(used, 0).buffer(), rows.buffer()));
  RETURN_IF_ERROR(Verify(rows, gradient, -kRate * pushes_to_first));
  return result;
}

absl::StatusOr<Result> AdamKernel(const Setting& setting) {
  // Adam reads the gradient, the weights and two moments, and writes the last three.
  constexpr double kPasses = 7;
  constexpr double kLearningRate = 1e-3;
  ASSIGN_OR_RETURN(const LoDTensor gradient, Sample(FloatsOf(64 * kMiB)));
  ASSIGN_OR_RETURN(const LoDTensor copy, LoDTensor::Zeros(DType::kFloat32, gradient.dims()));
  ASSIGN_OR_RETURN(const auto weights,
                   DenseBlock::Create(*copy.CopyTo(Place::Host()), 0, copy.numel(),
                                      Adam{.lr = kLearningRate}, MemoryBudget()));
  ThreadPool no_helpers(0);
  const std::vector<Gradient> gradients = {{gradient}};
  ASSIGN_OR_RETURN(
      Result result,
      Race(Rounds(setting),
           {{"", [&] { return weights->Apply(gradients, no_helpers); }, 3},
            {"memcpy", [&] { return CopySettledBytes(copy.buffer(), gradient.buffer()); }, 3}}));
  // Under a constant gradient, each step moves a weight by the learning rate.
  ASSIGN_OR_RETURN(const LoDTensor after, weights->Read(DType::kFloat32));
  const double moved = kLearningRate * weights->steps();
  for (int64_t i = 0; i < after.numel(); ++i) {
    const double expected = gradient.span<float>()[i] == 0 ? 0 : -moved;
    if (std::abs(after.span<float>()[i] - expected) > 1e-5) return DataLoss("a weight is wrong");
  }
  result.baselines["memcpy"] *= kPasses / 2;
  result.bytes = kPasses * gradient.buffer().size();
  return result;
}

Case TransferCase(std::string name, Way way, size_t bytes, Place place, Path path) {
  return {std::move(name), place.is_cuda(),
          [=](const Setting& setting) { return Transfer(setting, way, bytes, place, path); }};
}

}  // namespace

std::vector<Case> Cases() {
  const Place gpu = Place::Cuda();
  return {
      TransferCase("put_64mib", Way::kPut, 64 * kMiB, Place::Host(), Path::kTcp),
      TransferCase("get_64mib", Way::kGet, 64 * kMiB, Place::Host(), Path::kTcp),
      {"pushpull_64mib", false, [](const Setting& s) { return PushPull(s, Path::kTcp); }},
      {"shm_pushpull_64mib", false,
       [](const Setting& s) { return PushPull(s, Path::kSharedMemory); }},
      TransferCase("grpc_put_64mib", Way::kPut, 64 * kMiB, Place::Host(), Path::kGrpc),
      TransferCase("grpc_get_64mib", Way::kGet, 64 * kMiB, Place::Host(), Path::kGrpc),
      {"grpc_pushpull_64mib", false, [](const Setting& s) { return PushPull(s, Path::kGrpc); }},
      {"small_1kib", false, Small},
      {"small_beside_bulk", false, SmallBesideBulk},
      {"many_small", false, ManySmall},
      {"sparse_pullpush", false, SparsePullPush},
      {"adam_kernel", false, AdamKernel},
      TransferCase("gpu_put_256mib", Way::kPut, 256 * kMiB, gpu, Path::kTcp),
      TransferCase("gpu_get_256mib", Way::kGet, 256 * kMiB, gpu, Path::kTcp),
      TransferCase("gpu_shm_put_256mib", Way::kPut, 256 * kMiB, gpu, Path::kSharedMemory),
      TransferCase("gpu_shm_get_256mib", Way::kGet, 256 * kMiB, gpu, Path::kSharedMemory),
  };
}

}  // namespace sluice::bench
