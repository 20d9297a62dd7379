#include "server/fluid/optimizer_state.h"

#include <cmath>

#include "core/status.h"
#include "core/text.h"

namespace sluice::fluid {
namespace {

// A stored variable SCOPE/PARAMETER that holds one number.
struct StateLink {
  std::string parameter;
  float number = 0;
};

absl::StatusOr<StateLink> FindStateLink(EngineAdapter& adapter, const std::string& scope) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, adapter.Names(scope));
  if (names.empty()) return NotFound("nothing is in scope ", Quote(scope));
  ASSIGN_OR_RETURN(const Variable stored, adapter.Get(names[0]));
  const auto* number = std::get_if<LoDTensor>(&stored);
  if (names.size() > 1 || number == nullptr || number->dtype() != DType::kFloat32 ||
      number->numel() != 1) {
    return FailedPrecondition("scope ", Quote(scope), " must hold one float32 number");
  }
  return StateLink{names[0].substr(scope.size() + 1), number->span<float>()[0]};
}

absl::StatusOr<Variable> StateTensor(EngineAdapter& adapter, const StateLink& link) {
  ASSIGN_OR_RETURN(const DenseSnapshot snapshot, adapter.Snapshot(link.parameter));
  if (!(link.number >= 0 && link.number < snapshot.state.size())) {
    return FailedPrecondition("the optimizer of ", Quote(link.parameter), " has no state number ",
                              link.number);
  }
  const LoDTensor& state = snapshot.state[static_cast<size_t>(link.number)];
  if (state.numel() != snapshot.value.numel()) return state;
  return LoDTensor::Wrap(DType::kFloat32, snapshot.value.dims(), state.buffer());
}

// Fluid's Adam keeps each beta raised to the number of the coming step.
absl::StatusOr<Variable> PowerOfBeta(EngineAdapter& adapter, const StateLink& link) {
  ASSIGN_OR_RETURN(const DenseSnapshot snapshot, adapter.Snapshot(link.parameter));
  const bool ahead =
      snapshot.steps > 0 && adapter.Locate(link.parameter + kSkipFirstStepSuffix).ok();
  const float power = std::pow(link.number, static_cast<float>(snapshot.steps + (ahead ? 0 : 1)));
  return LoDTensor::FromVector(std::vector{power});
}

}  // namespace

absl::StatusOr<Variable> GetVariableOrState(EngineAdapter& adapter, const std::string& name) {
  absl::StatusOr<Variable> variable = adapter.Get(name);
  if (!absl::IsNotFound(variable.status())) return variable;
  for (const auto& [suffix, read] :
       {std::pair("@STATE_OF", &StateTensor), std::pair("@POWER_OF", &PowerOfBeta)}) {
    const absl::StatusOr<StateLink> link = FindStateLink(adapter, name + suffix);
    if (link.ok()) return read(adapter, *link);
    if (absl::IsFailedPrecondition(link.status())) return link.status();
  }
  return variable;
}

}  // namespace sluice::fluid
