#include "sluice/communicator.h"

#include "python/native/binding.h"

namespace sluice::python {
namespace {

using CommunicatorHandle = Handle<Communicator>;

Call OpenCommunicator(CommunicatorHandle& self, const nb::dict& given) {
  const Options values(given);
  CommunicatorOptions options;
  values.Read("rank", options.rank);
  values.Read("world", options.world);
  values.Read("gpu", options.places[0]);
  values.Read("servers", options.servers);
  values.Read("endpoints", options.endpoints);
  values.Read("coordinator", options.coordinator);
  values.Read("job", options.job_id);
  values.Read("ring", options.ring);
  values.Read("generation", options.generation);
  values.Read("timeout", options.timeout);
  values.Read("heartbeat_timeout", options.heartbeat_timeout);
  values.ReadCredentials(options.credentials);
  values.Read("insecure", options.insecure);
  values.Read("interface", options.interface);
  values.Read("heterogeneous", options.heterogeneous);
  values.Read("share_gpu", options.share_gpu);
  return self.Open([options] { return Communicator::Create(options); });
}

// The arguments of every collective; each takes those that it needs.
struct Arguments {
  explicit Arguments(const nb::dict& given) {
    const Options values(given);
    values.ReadEnum("op", op);
    values.Read("root", root);
    values.Read("merge", sparse.merge);
    values.Read("timeout", options.timeout);
    Stream stream = nullptr;
    values.Read("stream", stream);
    if (stream != nullptr) options.streams = {stream};
  }

  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  SparseOptions sparse;
  CollectiveOptions options;
};

using In = const LoDTensor&;
using Out = LoDTensor&;
using Dense = absl::Status (*)(Communicator&, In, Out, const Arguments&);

void BindDense(nb::class_<CommunicatorHandle>& type, const char* name, Dense collective) {
  type.def(name, [collective](const CommunicatorHandle& self, const LoDTensor& input,
                              const LoDTensor& output, const nb::dict& given) {
    return self.Run([=, arguments = Arguments(given)](Communicator& ring) {
      LoDTensor target = output;
      return collective(ring, input, target, arguments);
    });
  });
}

Call StartSparse(const CommunicatorHandle& self, const SelectedRows& input, const nb::dict& given) {
  const Scope results;
  auto work = [input, results, arguments = Arguments(given)](Communicator& ring) {
    SelectedRows output;
    RETURN_IF_ERROR(ring.AllReduceSparse(input, output, arguments.sparse, arguments.options));
    results.Set("rows", output);
    return absl::OkStatus();
  };
  return self.Run(work, results);
}

}  // namespace

void BindCommunicator(nb::module_& module) {
  module.def("prepare_process_to_share_gpu", &PrepareProcessToShareGpu);
  nb::class_<CommunicatorHandle> type(module, "Communicator");
  BindDense(type, "all_reduce", [](Communicator& ring, In in, Out out, const Arguments& with) {
    return ring.AllReduce(in, out, with.op, with.options);
  });
  BindDense(type, "broadcast", [](Communicator& ring, In in, Out out, const Arguments& with) {
    return ring.Broadcast(in, out, with.root, with.options);
  });
  BindDense(type, "all_gather", [](Communicator& ring, In in, Out out, const Arguments& with) {
    return ring.AllGather(in, out, with.options);
  });
  BindDense(type, "reduce_scatter", [](Communicator& ring, In in, Out out, const Arguments& with) {
    return ring.ReduceScatter(in, out, with.op, with.options);
  });
  type.def(nb::init<>())
      .def("open", &OpenCommunicator)
      .def("reform",
           [](CommunicatorHandle& self, const CommunicatorHandle& failed) {
             return self.Open([old = failed.Get()] { return old->Reform(); });
           })
      .def("close", &CommunicatorHandle::Close)
      .def("all_reduce_sparse", &StartSparse)
      .def("barrier",
           [](const CommunicatorHandle& self, const nb::dict& given) {
             return self.Run([options = Arguments(given).options](Communicator& ring) {
               return ring.Barrier(options);
             });
           })
      .def("synchronize",
           [](const CommunicatorHandle& self) {
             return self.Run([](Communicator& ring) { return ring.Synchronize(); });
           })
      .def("abort",
           [](const CommunicatorHandle& self, const std::string& reason) {
             const std::shared_ptr<Communicator> ring = self.Get();
             const WithoutGil unlocked;
             ring->Abort(reason);
           })
      .def("lost_ranks", [](const CommunicatorHandle& self) { return self.Get()->lost_ranks(); })
      .def("describe", [](const CommunicatorHandle& self) {
        const std::shared_ptr<Communicator> ring = self.Get();
        return nb::make_tuple(ring->rank(), ring->world(), static_cast<int>(ring->backend()));
      });
}

}  // namespace sluice::python
