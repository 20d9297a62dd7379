#include <nanobind/stl/tuple.h>

#include <tuple>

#include "core/hash.h"
#include "core/tensor/numbering.h"
#include "core/tensor/shape.h"
#include "python/native/client.h"

namespace sluice::python {
namespace {

// The ids of some bags.
using BaggedIds = RoutedBags;
// A table, its ids, and the tensor to fill.
using RowRequest = std::tuple<std::string, std::variant<LoDTensor, BaggedIds>, LoDTensor>;

struct EarlyRows {
  EarlyLookupPtr lookup;
};

Step StepToRead(const std::vector<RowRequest>& requests) {
  Step step;
  for (const auto& [table, ids, out] : requests) {
    const size_t index = step.reads.rows.size();
    const auto* bagged = std::get_if<BaggedIds>(&ids);
    if (bagged != nullptr) step.bags[index] = bagged->bags;
    step.reads.rows.push_back(
        {table, bagged != nullptr ? bagged->ids : std::get<LoDTensor>(ids), std::to_string(index)});
    step.into.Set(step.reads.rows.back().output, out);
  }
  return step;
}

Call StartReadRows(const ClientHandle& self, const std::vector<RowRequest>& requests,
                   const std::vector<EarlyRows>& early, const nb::dict& given) {
  Step step = StepToRead(requests);
  for (const EarlyRows& rows : early) step.completes_early.push_back(rows.lookup);
  return StartStepOf(self, std::move(step), given);
}

// Fetches the rows that have changed so far, so that a later StartReadRows may find none.
Call StartRefreshEarly(const ClientHandle& self, const std::vector<EarlyRows>& early,
                       const nb::dict& given) {
  Step step = {.expects_changes = true};
  for (const EarlyRows& rows : early) step.completes_early.push_back(rows.lookup);
  return StartStepOf(self, std::move(step), given);
}

// Returns the call, and a function that gives what a later StartReadRows completes.
nb::tuple StartReadEarly(const ClientHandle& self, const std::vector<RowRequest>& requests,
                         const nb::dict& given) {
  Step step = StepToRead(requests);
  const auto lookups = step.leaves_early = std::make_shared<std::vector<EarlyLookupPtr>>();
  return nb::make_tuple(StartStepOf(self, std::move(step), given), nb::cpp_function([lookups] {
                          std::vector<EarlyRows> early;
                          for (const EarlyLookupPtr& one : *lookups) early.push_back({one});
                          return early;
                        }));
}

// Cuts all bags into runs of `counts` bags.
std::vector<BaggedIds> SplitBags(const LoDTensor& ids, const LoDTensor& offsets,
                                 const std::optional<LoDTensor>& weights,
                                 const std::vector<size_t>& counts) {
  const Bags all = {offsets, weights.value_or(LoDTensor())};
  Check(all.Check(ids.numel()));
  std::vector<BaggedIds> runs;
  std::span<const int64_t> rest = offsets.span<const int64_t>();
  for (const size_t count : counts) {
    if (count >= rest.size()) Check(InvalidArgument("there are too few bags"));
    std::vector<int64_t> own(count + 1);
    std::ranges::transform(rest.first(count + 1), own.begin(),
                           [first = rest[0]](int64_t at) { return at - first; });
    runs.push_back({SliceRows(ids, rest[0], rest[count]),
                    {LoDTensor::FromVector(std::move(own)),
                     weights ? SliceRows(*weights, rest[0], rest[count]) : LoDTensor()}});
    rest = rest.subspan(count);
  }
  return runs;
}

// `scratch` is for ids on a GPU. Returns each list's distinct ids, and how many those are.
std::pair<std::vector<LoDTensor>, std::vector<int64_t>> NumberIdLists(
    const ClientHandle* handle, const LoDTensor& ids, std::vector<int64_t> lengths,
    const LoDTensor& out, const std::optional<LoDTensor>& scratch, const nb::dict& given) {
  const std::shared_ptr<Client> owner = handle != nullptr ? handle->Get() : nullptr;
  internal::ClientState* const client = owner ? &internal::ClientState::Of(*owner) : nullptr;
  const IdListsToNumber lists = {ids, std::move(lengths), out};
  NumberedLists numbered;
  if (scratch) {
    std::vector<int> servers(client != nullptr && client->servers() > 1 ? kShards : 0);
    for (int shard = 0; shard < std::ssize(servers); ++shard)
      servers[shard] = client->map.ServerOfShard(shard);
    GpuNumberingOptions options = {.scratch = scratch->buffer(), .server_of_shard = servers};
    Options(given).Read("stream", options.stream);
    Options(given).Read("height", options.height);
    const WithoutGil unlocked;
    numbered = NumberOnGpu(lists, options);
  } else {
    const WithoutGil unlocked;
    numbered = NumberOnHost(
        lists, client != nullptr ? client->PoolFor(ids.numel() * kBytesPerRoutedId) : nullptr);
  }
  std::vector<LoDTensor> distinct = Checked(std::move(numbered));
  std::vector<int64_t> counts(distinct.size());
  std::ranges::transform(distinct, counts.begin(), &LoDTensor::numel);
  return {std::move(distinct), std::move(counts)};
}

}  // namespace

void BindLookups(nb::module_& module, nb::class_<ClientHandle>& handle) {
  // Python only hands these two back.
  const nb::class_<EarlyRows> early_rows(module, "EarlyRows");
  const nb::class_<BagGradient> bag_gradient(module, "BagGradient");
  nb::class_<BaggedIds>(module, "Bags")
      .def_static("split", &SplitBags, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("with_gradient", [](const BaggedIds& bagged, const LoDTensor& rows) {
        return BagGradient{"", bagged.ids, bagged.bags, rows};
      });
  module.def("number_ids", &NumberIdLists, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
  module.def("gpu_numbering_bytes", [](int device, int64_t ids, int64_t lists) {
    return Checked(GpuNumberingBytes(device, ids, lists));
  });
  module.attr("with_cuda") = SLUICE_WITH_CUDA != 0;
  handle.def("read_rows", &StartReadRows)
      .def("read_early", &StartReadEarly)
      .def("refresh_early", &StartRefreshEarly);
}

}  // namespace sluice::python
