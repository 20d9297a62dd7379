#include "client/store/publishing.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include "client/store/following.h"
#include "python/native/client.h"
#include "transport/messages/values.h"

namespace sluice::python {
namespace {

using internal::ClientState;
using RangesByName = std::map<std::string, Selection::Ranges>;
using Targets = std::vector<std::optional<LoDTensor>>;

// `positions` has the offsets and the whole shape of each value that is a slice.
Call StartPublishing(const ClientHandle& self, const std::string& scope, const nb::dict& values,
                     const std::map<std::string, std::pair<Dims, Dims>>& positions,
                     const std::map<std::string, LoDTensor>& previous, const nb::dict& given) {
  VersionToPublish version = {.scope = scope, .options = CallOptionsOf<PutOptions>(given)};
  const Options options(given);
  options.Read("base", version.base);
  std::optional<std::tuple<uint32_t, uint32_t, uint64_t, uint64_t>> writer;
  options.Read("writer", writer);
  if (writer) {
    const auto [index, count, after, call] = *writer;
    version.writer.emplace().set_index(index);
    version.writer->set_count(count);
    version.writer->set_after(after);
    version.writer->set_call(call);
  }
  for (const auto [key, variable] : values) {
    const std::string name = VariableNameOf(key);
    PublishedValue& value = version.values.emplace_back();
    value.variable = {name, nb::cast<Variable>(variable)};
    if (const auto found = positions.find(name); found != positions.end())
      value.position = {found->second.first, found->second.second};
    if (const auto found = previous.find(name); found != previous.end())
      value.previous = found->second;
  }
  return StartCall(self, {},
                   [&](Client& client) { return StartPublish(ClientState::Of(client), version); });
}

Call StartRollingBack(const ClientHandle& self, const std::string& scope, uint64_t version,
                      const nb::dict& given) {
  const auto timeout = CallOptionsOf<PutOptions>(given).timeout;
  return StartCall(self, {},
                   [&](Client& client) { return client.RollBack(scope, version, timeout); });
}

Call StartFollowing(const ClientHandle& self, const std::string& scope, uint64_t have,
                    const nb::dict& held, const std::optional<RangesByName>& names,
                    const nb::dict& given) {
  const Scope into = ScopeOf(held);
  const auto options = CallOptionsOf<GetOptions>(given);
  return StartCall(self, into, [&](Client& client) {
    return StartFollow(ClientState::Of(client), scope, have, into,
                       {names.value_or(RangesByName()), !names}, options);
  });
}

// torch.compile puts this into the names of all that it wraps.
std::string PlainName(std::string name) {
  constexpr std::string_view kWrapper = "_orig_mod.";
  for (size_t at = 0; (at = name.find(kWrapper, at)) != std::string::npos;)
    at == 0 || name[at - 1] == '.' ? void(name.erase(at, kWrapper.size())) : void(++at);
  return name;
}

nb::tuple StartFetching(const ClientHandle& self, const std::string& scope,
                        std::tuple<uint64_t, uint64_t, uint64_t> held,
                        const std::set<std::string>& lacking, const RangesByName& names, bool all,
                        const nb::dict& given) {
  const auto options = CallOptionsOf<GetOptions>(given);
  const auto result = std::make_shared<FetchedVersion>();
  Call call = StartCall(self, {}, [&](Client& client) {
    const auto [version, upload, instance] = held;
    return StartFetchingVersion(ClientState::Of(client), scope, {version, upload, instance},
                                lacking, {names, all, PlainName}, options, result);
  });
  return nb::make_tuple(std::move(call), result);
}

nb::list DescribeTensors(const FetchedVersion& fetched) {
  const std::vector<TensorDownloads::Tensor>& tensors = fetched.downloads->tensors();
  nb::list described;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorDownloads::Tensor& tensor = tensors[i];
    described.append(nb::make_tuple(tensor.name, NameOf(static_cast<DType>(tensor.shape.dtype())),
                                    DimsOf(tensor.shape), tensor.box.dims, tensor.first,
                                    fetched.downloads->HasDeltas(i)));
  }
  return described;
}

LoDTensor ValuesOfTensor(const FetchedVersion& fetched, size_t index) {
  const TensorDownloads::Tensor& tensor = fetched.downloads->tensors().at(index);
  return Checked(LoDTensor::Wrap(static_cast<DType>(tensor.shape.dtype()), tensor.box.dims,
                                 fetched.downloads->ValuesOf(index)));
}

std::vector<Buffer> MemoryOfTargets(const Targets& targets) {
  std::vector<Buffer> memory;
  memory.reserve(targets.size());
  for (const auto& target : targets) memory.push_back(target ? target->buffer() : Buffer());
  return memory;
}

std::vector<size_t> PatchTargets(const ClientHandle& self, const FetchedVersion& fetched,
                                 const Targets& targets, const nb::dict& given) {
  const std::vector<Buffer> memory = MemoryOfTargets(targets);
  Stream stream = CallOptionsOf<GetOptions>(given).stream;
  const std::shared_ptr<Client> client = self.Get();
  uint64_t on_host = 0;
  for (const Buffer& target : memory) on_host += target.place().is_cuda() ? 0 : target.size();
  return Checked([&] {
    const WithoutGil unlocked;
    return fetched.downloads->Patch(memory, {ClientState::Of(*client).PoolFor(on_host), stream});
  }());
}

void CopyIntoTargets(const FetchedVersion& fetched, const Targets& targets, const nb::dict& given) {
  const std::vector<Buffer> memory = MemoryOfTargets(targets);
  Stream stream = CallOptionsOf<GetOptions>(given).stream;
  Check([&] {
    const WithoutGil unlocked;
    return fetched.downloads->CopyValues(memory, stream);
  }());
}

}  // namespace

void BindPublishing(nb::module_& module, nb::class_<ClientHandle>& handle) {
  module.def("plain_name", &PlainName);
  nb::class_<FetchedVersion>(module, "FetchedVersion")
      .def("held",
           [](const FetchedVersion& self) {
             return std::tuple(self.version.version, self.version.upload, self.version.instance);
           })
      .def("tensors", &DescribeTensors)
      .def("values", &ValuesOfTensor)
      .def("have_same_values", [](const FetchedVersion& self, size_t a,
                                  size_t b) { return self.downloads->HaveSameValues(a, b); })
      .def("copy_values", &CopyIntoTargets);
  handle.def("publish", &StartPublishing)
      .def("keep_versions",
           [](const ClientHandle& self, const std::string& scope, int keep) {
             return self.Run([=](Client& client) { return client.KeepVersions(scope, keep); });
           })
      .def("roll_back", &StartRollingBack)
      .def("follow", &StartFollowing, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("fetch_version", &StartFetching)
      .def("patch", &PatchTargets);
}

}  // namespace sluice::python
