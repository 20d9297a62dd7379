#include "client/call/client_state.h"

#include <algorithm>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice::internal {

ClientState::~ClientState() {
  std::vector<OperationPtr> running;
  {
    MutexLock lock(mutex_);
    closing_ = true;
    running.assign(operations_.begin(), operations_.end());
  }
  for (const OperationPtr& operation : running) operation->Fail(Cancelled("the client was closed"));
  {
    MutexLock lock(mutex_);
    while (!operations_.empty()) idle_.Wait(mutex_);
  }
  geo.reset();
  store_order.Stop();
  training_order.Stop();
  if (cluster != nullptr) cluster->Close();
  for (const auto& session : sessions) session->SayGoodbye(returning && has_checkpoints());
  const Deadline deadline = After(absl::Seconds(1));
  for (const auto& session : sessions) session->Close(deadline);
  timer.Stop();
  dialer.reset();
}

absl::Status ClientState::EnlistServers(bool wait) {
  if (servers() == 1) return absl::OkStatus();
  std::call_once(enlisting_, [this] {
    v1::Request nothing;
    nothing.mutable_settle();
    const OperationPtr operation =
        Operation::Start(*this, "enlisting the servers", options.timeout);
    enlistment_ = operation;
    auto on_error = [this, operation](const Answer& failed, const std::vector<Answer>&) {
      operation->Succeed([&](Operation::Versions&) {
        MutexLock lock(mutex_);
        if (failed.response.wrong_server_list()) wrong_server_list_ = failed.status;
        return failed.status;
      });
    };
    operation->Round(
        ToAll(*this, nothing), [operation](std::vector<Answer>&) { operation->Succeed(); },
        on_error);
  });
  // Any other error also meets the change itself, if it concerns that.
  if (wait) Pending(enlistment_).Wait().IgnoreError();
  MutexLock lock(mutex_);
  return wrong_server_list_;
}

ThreadPool* ClientState::PoolFor(uint64_t bytes) {
  static constexpr int kMostThreads = 16;
  if (bytes < kMiB) return nullptr;
  std::call_once(starting_pool_, [this] {
    pool_ = std::make_unique<ThreadPool>(std::min(cores.load(), kMostThreads) - 1);
  });
  return pool_.get();
}

uint32_t ClientState::PartsFor(const LoDTensor& tensor) const {
  return PartsFor(tensor.buffer().size(), RowCount(tensor.dims()));
}

bool ClientState::AllServersHave(std::string_view capability) const {
  return std::ranges::all_of(sessions, [&](const std::unique_ptr<ClientSession>& session) {
    return session->CheckCapability({}, {.capability = capability}).ok();
  });
}

absl::Duration ClientState::StepTimeout() const {
  return absl::Milliseconds(job.step_timeout_ms()) + absl::Seconds(5);
}

bool ClientState::Register(const OperationPtr& operation) {
  MutexLock lock(mutex_);
  if (!closing_) operations_.insert(operation);
  return !closing_;
}

void ClientState::Unregister(const OperationPtr& operation) {
  MutexLock lock(mutex_);
  operations_.erase(operation);
  if (closing_) idle_.NotifyAll();
}

ClientState::Layout ClientState::FindLayout(const std::string& name) {
  MutexLock lock(mutex_);
  const auto found = layouts_.find(name);
  return found != layouts_.end() ? found->second.layout : nullptr;
}

void ClientState::AddLayout(const v1::Placement& placement) {
  MutexLock lock(mutex_);
  layouts_[placement.shape().name()] = {std::make_shared<v1::Placement>(placement), true};
}

void ClientState::DoubtLayouts() {
  MutexLock lock(mutex_);
  for (auto& [name, known] : layouts_) known.sure = false;
}

bool ClientState::IsSureOfLayout(const std::string& name) {
  MutexLock lock(mutex_);
  const auto found = layouts_.find(name);
  return found != layouts_.end() && found->second.sure;
}

void ClientState::LoseStep(const absl::Status& why) {
  MutexLock lock(mutex_);
  lost_step_.Update(Annotate(why, "an earlier push failed, so this trainer cannot go on"));
}

absl::Status ClientState::lost_step() {
  MutexLock lock(mutex_);
  return lost_step_;
}

absl::StatusOr<std::vector<Answer>> RunRound(ClientState& client, const char* verb,
                                             absl::Duration timeout,
                                             std::vector<Exchange> exchanges) {
  const OperationPtr operation = Operation::Start(client, verb, timeout);
  auto result = std::make_shared<std::vector<Answer>>();
  operation->Round(std::move(exchanges), [operation, result](std::vector<Answer>& answers) {
    *result = std::move(answers);
    operation->Succeed();
  });
  RETURN_IF_ERROR(Pending(operation).Wait());
  return std::move(*result);
}

std::vector<Exchange> ToAll(const ClientState& client, const v1::Request& request) {
  std::vector<Exchange> exchanges;
  exchanges.reserve(client.servers());
  for (int server = 0; server < client.servers(); ++server) exchanges.push_back({server, request});
  return exchanges;
}

size_t ByServer::IndexOf(int server) {
  if (index_[server] < 0) {
    index_[server] = static_cast<int>(exchanges_.size());
    exchanges_.push_back({server});
  }
  return index_[server];
}

}  // namespace sluice::internal
