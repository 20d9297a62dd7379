#include <nanobind/stl/tuple.h>

#include <numeric>
#include <tuple>

#include "core/tensor/shape.h"
#include "core/thread/parallel.h"
#include "python/native/client.h"

namespace sluice::python {
namespace {

// The ids of some bags.
using BaggedIds = RoutedBags;
// A table, its ids, and the tensor to fill.
using RowRequest = std::tuple<std::string, std::variant<LoDTensor, BaggedIds>, LoDTensor>;

struct EarlyRows {
  ReadPlanPtr plan;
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
  for (const EarlyRows& rows : early) step.completes_early.push_back(rows.plan);
  return StartStepOf(self, std::move(step), given);
}

// Returns the call, and a function that gives what a later StartReadRows completes.
nb::tuple StartReadEarly(const ClientHandle& self, const std::vector<RowRequest>& requests,
                         const nb::dict& given) {
  Step step = StepToRead(requests);
  const auto plans = step.leaves_early = std::make_shared<std::vector<ReadPlanPtr>>();
  return nb::make_tuple(StartStepOf(self, std::move(step), given), nb::cpp_function([plans] {
                          std::vector<EarlyRows> early;
                          for (const ReadPlanPtr& plan : *plans) early.push_back({plan});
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

// Does in host memory what python/sluice/torch/_numbering.py describes. `lists` are its lists of
// ids, and `out` takes `places`, `order` and `starts`, one after another. Returns the `counts`.
std::vector<int64_t> NumberIdLists(const ClientHandle* handle, const std::vector<LoDTensor>& lists,
                                   const LoDTensor& distinct, const LoDTensor& out) {
  std::vector<int64_t> firsts = {0};
  for (const LoDTensor& list : lists)
    firsts.push_back(firsts.back() + std::ssize(list.span<int64_t>()));
  const int64_t total = firsts.back();
  if (distinct.span<int64_t>().size() < total || out.span<int64_t>().size() <= 3 * total) {
    Check(InvalidArgument("the outputs are too small"));
  }
  const std::shared_ptr<Client> client = handle != nullptr ? handle->Get() : nullptr;
  std::vector<int64_t> counts(lists.size());
  absl::Status status;
  {
    const WithoutGil unlocked;
    ThreadPool* const pool =
        client ? internal::ClientState::Of(*client).PoolFor(total * kBytesPerRoutedId) : nullptr;
    std::vector<DistinctIds> found(lists.size());
    status = RunTasks(pool, std::ssize(lists), [&](int64_t i) {
      const auto ids = lists[i].span<const int64_t>();
      ASSIGN_OR_RETURN(found[i], FindDistinctIds({&ids, 1}, MemoryBudget(), pool));
      counts[i] = std::ssize(found[i].ids);
      return absl::OkStatus();
    });
    std::vector<int64_t> bases(lists.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), bases.begin() + 1);
    int64_t* const places = out.span<int64_t>().data();
    int64_t* const starts = places + 2 * total;
    const auto write = [&](int64_t i) {
      const std::span<const uint32_t> positions = found[i].positions;
      const std::span order(places + total + firsts[i], positions.size());
      const std::span own_starts(starts + bases[i], counts[i]);
      std::ranges::copy(found[i].ids, distinct.span<int64_t>().data() + bases[i]);
      std::ranges::transform(positions, places + firsts[i],
                             [base = bases[i]](int64_t at) { return base + at; });
      GroupByPosition(positions, own_starts, order);
      for (const std::span<int64_t> indexes : {order, own_starts}) {
        std::ranges::for_each(indexes, [first = firsts[i]](int64_t& index) { index += first; });
      }
      return absl::OkStatus();
    };
    if (status.ok()) status = RunTasks(pool, std::ssize(lists), write);
    starts[bases.back()] = total;
  }
  Check(status);
  return counts;
}

// Empty if there is one server.
std::vector<int> ServersOfShards(const ClientHandle& self) {
  const std::shared_ptr<Client> client = self.Get();
  const ShardMap& map = internal::ClientState::Of(*client).map;
  std::vector<int> servers(map.servers() > 1 ? kShards : 0);
  for (int shard = 0; shard < std::ssize(servers); ++shard)
    servers[shard] = map.ServerOfShard(shard);
  return servers;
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
  module.def("number_ids", &NumberIdLists, nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  handle.def("read_rows", &StartReadRows)
      .def("read_early", &StartReadEarly)
      .def("servers_of_shards", &ServersOfShards);
}

}  // namespace sluice::python
