// The module itself: errors, calls, the job and the server.

#include <unistd.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "client/call/completion.h"
#include "collective/socket.h"
#include "core/token.h"
#include "python/native/binding.h"
#include "sluice/job.h"
#include "sluice/server.h"

namespace sluice::python {
namespace {

std::atomic<pid_t> claimed_by = 0;

bool WaitForCall(const Call& call, double seconds) {
  ClaimProcess();
  bool done = false;
  {
    const WithoutGil unlocked;
    done = call.pending.WaitFor(absl::Seconds(seconds));
  }
  ReleaseReturnedArrays();
  return done;
}

void CancelCall(const Call& call) {
  ClaimProcess();
  const WithoutGil unlocked;
  call.pending.Cancel();
}

nb::dict ResultsOf(const Call& call) {
  nb::dict results;
  for (const std::string& name : call.results.Names()) {
    results[name.c_str()] = Checked(call.results.FindLocal(name));
  }
  return results;
}

nb::tuple DescribeJob() {
  const Job job = Checked(FindJob());
  return nb::make_tuple(job.rank, job.world, job.local_rank, job.servers, job.endpoints,
                        job.endpoint, job.coordinator, job.id, job.restart,
                        job.restart_is_per_host);
}

Call OpenServer(Handle<Server>& handle, const nb::dict& given) {
  const Options values(given);
  ServerOptions options;
  values.Read("listen", options.listen);
  values.Read("trainers", options.trainers);
  values.ReadEnum("mode", options.mode);
  values.Read("staleness", options.staleness);
  values.Read("geo_steps", options.geo_steps);
  values.Read("step_timeout", options.step_timeout);
  values.Read("heartbeat_timeout", options.heartbeat_timeout);
  values.Read("threads", options.threads);
  values.Read("max_memory_bytes", options.max_memory_bytes);
  values.Read("checkpoint_dir", options.checkpoint_dir);
  values.Read("checkpoint_every", options.checkpoint_every);
  values.Read("checkpoint_keep", options.checkpoint_keep);
  values.Read("serve", options.serve);
  values.Read("server_index", options.server_index);
  values.Read("server_count", options.server_count);
  values.Read("cluster", options.cluster);
  values.Read("backups", options.backups);
  values.Read("partitions", options.partitions);
  values.Read("advertise", options.advertise);
  values.Read("failover_timeout", options.failover_timeout);
  values.Read("metrics_listen", options.metrics_listen);
  values.Read("trace_dir", options.trace_dir);
  values.Read("config_file", options.config_file);
  values.ReadCredentials(options.credentials);
  values.Read("read_token", options.read_token);
  values.Read("insecure", options.insecure);
  values.Read("shared_memory", options.shared_memory);
  if (options.credentials.token.empty()) {
    options.credentials.token = Checked(TokenFromEnvironment());
  }
  return handle.Open([options] { return Server::Start(options); });
}

void BindServer(nb::module_& module) {
  using Self = Handle<Server>;
  nb::class_<Self>(module, "Server")
      .def(nb::init<>())
      .def("open", &OpenServer)
      .def("close", &Self::Close)
      .def("address", [](const Self& self) { return self.Get()->address(); })
      .def("metrics_port", [](const Self& self) { return self.Get()->metrics_port(); })
      .def("wait",
           [](const Self& self, double seconds) {
             const std::shared_ptr<Server> server = self.Get();
             const WithoutGil unlocked;
             return server->WaitForJob(absl::Seconds(seconds));
           })
      .def("stop", [](const Self& self, double grace) {
        return self.Run([grace](Server& server) { return server.Stop(absl::Seconds(grace)); });
      });
}

}  // namespace

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::bytes message(status.message().data(), status.message().size());
  nb::module_::import_("sluice._errors")
      .attr("raise_status")(absl::StatusCodeToString(status.code()), message);
}

bool Forked() { return claimed_by != 0 && claimed_by != getpid(); }

void ClaimProcess() {
  if (claimed_by == 0) claimed_by = getpid();
  if (!Forked()) return;
  Check(FailedPrecondition("Sluice cannot be used after fork: process ", claimed_by.load(),
                           " had already used it; start workers with the \"spawn\" method, or "
                           "fork before making any Client, Server or Communicator"));
}

Pending InBackground(std::function<absl::Status()> work) {
  auto completion = std::make_shared<internal::Completion>();
  std::thread([completion, work = std::move(work)]() mutable {
    const absl::Status status = work();
    work = nullptr;
    completion->Publish(status);
  }).detach();
  return Pending(completion);
}

void Options::Read(const char* key, std::optional<absl::Duration>& field) const {
  std::optional<double> seconds;
  Read(key, seconds);
  if (!seconds) return;
  if (std::isnan(*seconds) || *seconds < 0) Check(InvalidArgument(key, " is ", *seconds));
  field = absl::Seconds(*seconds);
}

void Options::Read(const char* key, absl::Duration& field) const {
  std::optional<absl::Duration> given;
  Read(key, given);
  field = given.value_or(field);
}

void Options::Read(const char* key, Place& field) const {
  int gpu = -1;
  Read(key, gpu);
  if (gpu >= 0) field = Place::Cuda(gpu);
}

void Options::Read(const char* key, Stream& field) const {
  uintptr_t address = 0;
  Read(key, address);
  field = reinterpret_cast<Stream>(address);
}

void Options::ReadCredentials(Credentials& credentials) const {
  Read("token", credentials.token);
  Read("ca_file", credentials.ca_file);
  Read("cert_file", credentials.cert_file);
  Read("key_file", credentials.key_file);
}

}  // namespace sluice::python

NB_MODULE(_native, module) {
  namespace py = sluice::python;
  // Daemon threads and forked children keep their objects until the process ends, which nanobind
  // would report as leaks.
  nanobind::set_leak_warnings(false);
  module.attr("version") = SLUICE_VERSION;
  module.def("forked", &py::Forked);
  module.def("find_job", &py::DescribeJob);
  module.def("listen_address_for", &sluice::collective::ListenAddressFor,
             nanobind::call_guard<py::WithoutGil>());
  module.def("tune_process_for_transfers", &sluice::TuneProcessForTransfers);

  nanobind::class_<py::Call>(module, "Call")
      .def("wait", &py::WaitForCall)
      .def("cancel", &py::CancelCall)
      .def("check", [](const py::Call& call) { py::Check(call.pending.Wait()); })
      .def("version",
           [](const py::Call& call, std::string_view name) { return call.pending.version(name); })
      .def("result",
           [](const py::Call& call, std::string_view name) {
             return py::Checked(call.results.FindLocal(name));
           })
      .def("results", &py::ResultsOf);

  py::BindVariables(module);
  py::BindServer(module);
  py::BindClient(module);
  py::BindCommunicator(module);
  py::BindExit(module);
  py::BindLog(module);
}
