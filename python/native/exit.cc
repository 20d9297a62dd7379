// Leaves a job when the process exits. Python's own exit handlers are not told the exit status, and
// a script that ends with sys.exit(1) must not look finished to the other trainers.

#include <cstdio>
#include <cstdlib>

#include "client/training/step.h"
#include "python/native/binding.h"
#include "sluice/client.h"
#include "sluice/server.h"

namespace sluice::python {
namespace {

// What to finish when the process exits. Either member may be null.
struct Membership {
  std::shared_ptr<Client> client;
  std::shared_ptr<Server> server;
};

absl::Status FinishJob(Membership& job) {
  if (job.client != nullptr && job.client->mode() == Mode::kSync) {
    // The script may have ended between a backward and its step. Finish reports any error.
    Withdraw(internal::ClientState::Of(*job.client), v1::Train::OWN_GRADIENTS).IgnoreError();
  }
  if (job.client != nullptr) RETURN_IF_ERROR(job.client->Finish());
  job.client = nullptr;
  if (job.server == nullptr) return absl::OkStatus();
  job.server->WaitForJob(absl::InfiniteDuration());
  return job.server->Stop();
}

void LeaveJob(int exit_status, void* membership) {
  if (Forked()) return;
  const std::unique_ptr<Membership> job(static_cast<Membership*>(membership));
  const absl::Status status = exit_status == 0 ? FinishJob(*job) : absl::OkStatus();
  if (status.ok()) return;
  std::fputs(Cat("sluice: the job did not finish: ", status.message(), "\n").c_str(), stderr);
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

// Call it from a Python exit handler, so that it runs before any library's static destructors.
void FinishIfExitSucceeds(const Handle<Client>* client, const Handle<Server>* server) {
  on_exit(LeaveJob, new Membership{client != nullptr ? client->Get() : nullptr,
                                   server != nullptr ? server->Get() : nullptr});
}

}  // namespace

void BindExit(nb::module_& module) {
  module.def("finish_if_exit_succeeds", &FinishIfExitSucceeds, nb::arg().none(), nb::arg().none());
}

}  // namespace sluice::python
