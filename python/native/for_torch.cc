#include "client/status.h"
#include "client/tables/optimizer_state.h"
#include "client/training/step.h"
#include "python/native/client.h"

namespace sluice::python {
namespace {

using internal::ClientState;

// Runs `ask`. Returns the call, and a function that gives its value.
template <typename T, typename Ask>
nb::tuple StartAsking(const ClientHandle& self, Ask ask) {
  auto value = std::make_shared<T>();
  Call call = self.Run([value, ask = std::move(ask)](Client& client) {
    ASSIGN_OR_RETURN(*value, ask(client));
    return absl::OkStatus();
  });
  return nb::make_tuple(std::move(call), nb::cpp_function([value] { return *value; }));
}

using StepsAndRanks = std::pair<uint64_t, std::vector<std::pair<int, std::optional<uint64_t>>>>;

// The job's step, and each trainer with the steps that it has ended, unless it has finished.
absl::StatusOr<StepsAndRanks> AskForStanding(Client& client) {
  ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> statuses, FetchStatus(client));
  const v1::ServerStatus& first = statuses[0];
  if (!first.failure().empty()) return FailedPrecondition(first.failure());
  StepsAndRanks standing = {first.step(), {}};
  for (const v1::ServerStatus::Trainer& trainer : first.trainers()) {
    const bool finished = trainer.state() == v1::ServerStatus::Trainer::FINISHED;
    standing.second.emplace_back(trainer.rank(),
                                 finished ? std::nullopt : std::optional(trainer.steps()));
  }
  return standing;
}

using PiecesAndSteps = std::pair<std::vector<Variable>, uint64_t>;

nb::tuple StartReadState(const ClientHandle& self, const std::string& name, uint32_t array) {
  return StartAsking<PiecesAndSteps>(self, [=](Client& client) -> absl::StatusOr<PiecesAndSteps> {
    ASSIGN_OR_RETURN(StateArray state, ReadStateArray(ClientState::Of(client), name, array));
    return PiecesAndSteps(std::move(state.pieces), state.steps);
  });
}

// Whether the name is a table with no padding id.
nb::tuple StartLacksPadding(const ClientHandle& self, const std::string& name) {
  return StartAsking<bool>(self, [name](Client& client) -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto layout, LocateParameter(ClientState::Of(client), name));
    return layout != nullptr && layout->table() && !layout->pads();
  });
}

Call StartSetArray(const ClientHandle& self, const std::string& name,
                   const std::optional<LoDTensor>& ids, const LoDTensor& values, uint32_t array) {
  return self.Run([=](Client& client) {
    ClientState& state = ClientState::Of(client);
    return ids ? SetArrayOfRows(state, name, *ids, values, array)
               : SetArrayOfParameter(state, name, values, array);
  });
}

Call StartRestart(const ClientHandle& self, const nb::dict& optimizer, const Names& names,
                  uint64_t steps) {
  return self.Run([=, rule = OptimizerOf(optimizer)](Client& client) {
    return ChangeOptimizer(ClientState::Of(client), rule, names, steps);
  });
}

bool TakesEdits(const ClientHandle& self) {
  return ClientState::Of(*self.Get()).AllServersHave(kEdits);
}

Call StartWithdraw(const ClientHandle& self, bool whole_step) {
  return self.Run([whole_step](Client& client) {
    return Withdraw(ClientState::Of(client),
                    whole_step ? v1::Train::WHOLE_STEP : v1::Train::OWN_GRADIENTS);
  });
}

}  // namespace

void BindForTorch(nb::class_<ClientHandle>& handle) {
  handle
      .def(
          "standing",
          [](const ClientHandle& self) { return StartAsking<StepsAndRanks>(self, AskForStanding); })
      .def("step_timeout",
           [](const ClientHandle& self) {
             return absl::ToDoubleSeconds(ClientState::Of(*self.Get()).StepTimeout());
           })
      .def("takes_edits", &TakesEdits)
      .def("read_state", &StartReadState)
      .def("lacks_padding", &StartLacksPadding)
      .def("set_array", &StartSetArray, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("restart_optimizer", &StartRestart)
      .def("withdraw", &StartWithdraw);
}

}  // namespace sluice::python
