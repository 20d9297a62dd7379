// A checkpoint's files, read without their checksums onto any number of servers, and their names.
// What loads must train, and be saved and loaded again.
//
// An input is a byte for the server to load, then the servers' files with a separator after each.
// Another separator parts a file from its bases.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <numeric>

#include "cluster/shard_map.h"
#include "core/hash.h"
#include "core/tensor/shape.h"
#include "fuzz/harness.h"
#include "fuzz/mutate_message.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/snapshot.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice::fuzz {
namespace {

using checkpoint::FileReader;

constexpr std::string_view kFileEnd = "\xF7\xEE\xF7";
constexpr std::string_view kBaseFollows = "\xF7\xED\xF7";
constexpr std::array<ServerIndex, 6> kServers = {{{0, 1}, {0, 2}, {1, 2}, {0, 3}, {1, 3}, {2, 3}}};
constexpr size_t kMaxFiles = 3;
constexpr size_t kMaxChain = 4;

// A file that touches no disk, so that syncing it is free.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes = "") : fd_(memfd_create("part", MFD_CLOEXEC)) {
    Require(write(fd_, bytes.data(), bytes.size()) == bytes.size(), "a memory file is written");
  }
  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile() { close(fd_); }

  std::string path() const { return Cat("/proc/self/fd/", fd_); }

 private:
  const int fd_;
};

std::string Saved(ServerImage image, ServerIndex server, size_t bases = 0) {
  const MemoryFile file;
  checkpoint::v1::Preamble preamble;
  for (size_t i = 0; i < bases; ++i) preamble.add_bases()->set_name("base");
  Must(checkpoint::Snapshot(std::move(image))
           .Write(server, preamble, BufferedWriter(Must(File::Open(file.path(), O_WRONLY)))));
  std::ifstream written(file.path(), std::ios::binary);
  return {std::istreambuf_iterator<char>(written), {}};
}

absl::StatusOr<ServerImage> Loaded(const std::vector<std::string_view>& files, ServerIndex server,
                                   FileReader::Checksums checksums, const MemoryBudget& budget) {
  std::vector<checkpoint::FileChain> parts;
  for (std::string_view bytes : files) {
    checkpoint::FileChain& chain = parts.emplace_back();
    do {
      const MemoryFile file(TakeUntil(bytes, kBaseFollows));
      ASSIGN_OR_RETURN(FileReader link, FileReader::Open(file.path(), checksums));
      chain.push_back(std::move(link));
    } while (!bytes.empty() && chain.size() < kMaxChain);
  }
  checkpoint::LoadSource source(parts, server, budget);
  return checkpoint::LoadImage(source);
}

// One step, with the first rows as their own gradient.
void TrainOneStep(const DeclaredParameter& declared) {
  static ThreadPool pool(0);
  Parameter& parameter = *declared.parameter();
  const std::vector<int64_t> ids = {0, 1, 1};
  const absl::StatusOr<LoDTensor> rows = parameter.Lookup(ids, true, pool);
  if (!rows.ok()) return;
  const Gradient gradient = {Must(SelectedRows::Create(ids, 0, *rows))};
  if (parameter.Check(gradient.value).ok()) parameter.Apply({&gradient, 1}, pool).IgnoreError();
  const std::vector<int64_t> seen_once = {7};
  parameter.Lookup(seen_once, true, pool).IgnoreError();
}

void ReadFiles(ServerIndex server, std::string_view input) {
  std::vector<std::string_view> files;
  while (!input.empty() && files.size() < kMaxFiles) files.push_back(TakeUntil(input, kFileEnd));
  if (files.empty()) return;
  // A server whose index is as it was reads only its own file.
  if (files.size() == server.count) files = {files[server.index]};
  const MemoryBudget budget(8 * kMiB);
  absl::StatusOr<ServerImage> image = Loaded(files, server, FileReader::Checksums::kIgnore, budget);
  if (image.ok()) {
    const std::vector<ParameterPtr> parameters = image->parameters;
    const std::string again = Saved(*std::move(image), server);
    RequireOk(Loaded({again}, server, FileReader::Checksums::kVerify, MemoryBudget()).status());
    for (const ParameterPtr& declared : parameters) {
      TrainOneStep(*declared);
      declared->Read().IgnoreError();
    }
  }
  image = ServerImage();
  Require(budget.used() == 0, "all memory is refunded");
}

// One name a line.
void ReadNames(ServerIndex server, std::string_view input) {
  checkpoint::FileNames names;
  while (!input.empty()) {
    const std::string text(TakeUntil(input, "\n"));
    const std::optional<checkpoint::FileName> name = checkpoint::FileName::Parse(text);
    if (!name || std::count(names.begin(), names.end(), *name) > 0) continue;
    Require(text.find('/') == std::string::npos, "a part's name is no path");
    names.push_back(*name);
  }
  const checkpoint::Catalog catalog(names);
  const absl::StatusOr<checkpoint::FileNames> newest = catalog.Newest(server);
  if (!newest.ok()) return;
  const checkpoint::Catalog pruned = catalog.Without(catalog.Obsolete(1));
  Require(Must(pruned.Newest(server)) == *newest, "pruning keeps the newest checkpoint");
}

ParameterPtr Trained(const v1::Declare& declaration, std::vector<NamedVariable> values) {
  auto declared =
      Must(DeclaredParameter::Create(declaration, std::move(values), 1, MemoryBudget()));
  TrainOneStep(*declared);
  return declared;
}

uint32_t PartAt(ServerIndex server, const std::string& name) {
  return *ShardMap(server.count).PartOn(server.index, name, server.count);
}

ServerImage TrainingImage(ServerIndex server, const Optimizer& optimizer) {
  ServerImage image{.job = {3, {{.rank = 0, .steps = 3, .position = "p"}}}};
  v1::Declare dense;
  dense.set_name("w");
  dense.add_dims(2 * server.count);
  dense.set_parts(server.count);
  dense.set_part(PartAt(server, "w"));
  dense.set_splits(true);
  *dense.mutable_optimizer() = EncodeOptimizer(optimizer);
  image.parameters.push_back(Trained(dense, {{"w", LoDTensor::FromVector<float>({1, 2})}}));
  if (server.index > 0) return image;
  const TableOptions table = {.width = 2, .optimizer = optimizer, .admit_after = 2};
  image.parameters.push_back(Trained(EncodeTable("emb", table), {}));
  return image;
}

// A table's whole file and two incremental ones, the newest first. It must be large for its changes
// to be worth saving alone.
std::string SavedChain(const Optimizer& optimizer) {
  static ThreadPool pool(0);
  const ParameterPtr table = Trained(
      EncodeTable("emb", {.width = 512, .optimizer = optimizer, .evict_after_idle_steps = 9}), {});
  std::vector<int64_t> ids(48);
  std::iota(ids.begin(), ids.end(), 0);
  Must(table->parameter()->Lookup(ids, true, pool));
  std::string chain;
  for (size_t bases = 0; bases < 3; ++bases) {
    chain.insert(0, Saved({.parameters = {table}}, {0, 1}, bases) + std::string(kBaseFollows));
    TrainOneStep(*table);
    Must(table->table()->PrepareDeleteRows(std::span(ids).subspan(10 + bases, 2)))->Commit(pool);
  }
  const FileReader newest =
      Must(FileReader::Open(MemoryFile(chain.substr(0, chain.find(kBaseFollows))).path()));
  Require(newest.manifest().tables(0).incremental(), "the seed is incremental");
  return chain;
}

// Two variables have a part on every server. The first is published too.
ServerImage StoreImage(ServerIndex server) {
  ServerImage image{.commits = 2, .stored = {{"s/id", Variable(NcclId()), 1}}};
  for (const auto& [name, value] : SampleVariables()) {
    if (name != "w" && name != "rows") continue;
    v1::Placement placement;
    DescribeValue(name, value, *placement.mutable_shape());
    placement.mutable_shape()->set_dims(0, placement.shape().dims(0) * server.count);
    placement.set_parts(server.count);
    placement.set_upload(image.uploads.size() + 1);
    image.uploads.push_back({placement.upload(), name, 1, {{{name, value}, 1}}});
    image.stored.push_back({name, placement, 1});
    if (image.publications.empty()) {
      *image.publications.emplace_back(PublicationImage{"s", 1}).variables.Add() = placement;
    }
  }
  // The next version changes the first element, and keeps that one as its history.
  PublicationImage& published = image.publications[0];
  published.history.push_back({published.version++, true, {}, published.variables});
  published.variables[0].set_upload(9);
  const LoDTensor delta =
      LoDTensor::FromVector<uint8_t>({1, 0, 0, 0, 0, 0, 0, 0, 7, 7, 7, 7, 0, 0});
  image.uploads.push_back({9, "s/", 2, {{{"w", delta}, 2, true}}, false, 2, 1});
  return image;
}

// A file ends with its manifest, and then that one's offset, size and checksum.
void MutateManifest(std::string& file, std::minstd_rand& random) {
  std::array<uint64_t, 3> trailer{};
  if (file.size() < sizeof(trailer)) return;
  const size_t end = file.size() - sizeof(trailer);
  std::memcpy(trailer.data(), file.data() + end, sizeof(trailer));
  checkpoint::v1::Manifest manifest;
  if (trailer[0] > end || !manifest.ParseFromString(file.substr(trailer[0], end - trailer[0]))) {
    return;
  }
  MutateMessage(manifest, random);
  trailer[1] = manifest.ByteSizeLong();
  file.resize(trailer[0]);
  manifest.AppendToString(&file);
  file.append(reinterpret_cast<const char*>(trailer.data()), sizeof(trailer));
}

}  // namespace

std::string MutateInput(std::string_view input, std::minstd_rand& random) {
  std::string mutated(1, static_cast<char>(TakeByte(input)));
  while (!input.empty()) {
    std::string_view chain = TakeUntil(input, kFileEnd);
    while (!chain.empty()) {
      std::string file(TakeUntil(chain, kBaseFollows));
      if ((input.empty() && chain.empty()) || random() % 2 == 0) MutateManifest(file, random);
      mutated.append(file).append(chain.empty() ? kFileEnd : kBaseFollows);
    }
  }
  return mutated;
}

std::vector<std::string> Seeds() {
  const std::array<Optimizer, 3> optimizers = {Adam{}, Sgd{.momentum = 0.5},
                                               Adagrad{.row_wise = true}};
  std::vector<std::string> seeds;
  for (size_t server = 0; server < kServers.size(); ++server) {
    for (const int count : {1, 2}) {
      std::string training(1, static_cast<char>(server));
      std::string store(1, static_cast<char>(server));
      for (int index = 0; index < count; ++index) {
        const ServerIndex writer = {index, count};
        training += Cat(Saved(TrainingImage(writer, optimizers[server % 3]), writer), kFileEnd);
        store += Cat(Saved(StoreImage(writer), writer), kFileEnd);
      }
      seeds.insert(seeds.end(), {training, store});
    }
    if (server < 2)
      seeds.push_back(Cat(static_cast<char>(server), SavedChain(Adagrad{.row_wise = true})));
    seeds.push_back(Cat(static_cast<char>(server),
                        "run2-step9-server0of2.ckpt\nrun2-step8-server0of2.ckpt\n",
                        "run2-step8-server1of2.ckpt\nrun1-save1-server0of1.ckpt\n",
                        "run2-step8-again1-server0of2.ckpt"));
  }
  return seeds;
}

void TestOne(std::string_view input) {
  const ServerIndex server = kServers[TakeByte(input) % kServers.size()];
  input.starts_with("run") ? ReadNames(server, input) : ReadFiles(server, input);
}

}  // namespace sluice::fuzz
