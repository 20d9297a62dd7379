#pragma once

// What the parts of sluice._native.Client share.

#include "client/training/step.h"
#include "python/native/binding.h"
#include "sluice/client.h"

namespace sluice::python {

using ClientHandle = Handle<Client>;
using Names = std::vector<std::string>;

std::string VariableNameOf(nb::handle key);
Scope ScopeOf(const nb::dict& values);
Optimizer OptimizerOf(const nb::dict& given);

template <typename T>
T CallOptionsOf(const nb::dict& given) {
  const Options values(given);
  T options;
  values.Read("timeout", options.timeout);
  values.Read("stream", options.stream);
  if constexpr (std::is_same_v<T, PutOptions>) {
    values.Read("keep", options.keep);
  } else {
    values.Read("gpu", options.place);
    values.Read("in_place", options.in_place);
  }
  if constexpr (std::is_same_v<T, GetOptions>) {
    values.Read("min_version", options.min_version);
    values.Read("version", options.version);
  }
  if constexpr (std::is_same_v<T, StepOptions>) {
    values.Read("samples", options.samples);
    values.Read("end_step", options.end_step);
    values.Read("read_only", options.read_only);
    nb::bytes position("");
    values.Read("position", position);
    options.position.assign(position.c_str(), position.size());
  }
  return options;
}

// Starting a call can take a pass over its tensors, so it is done without the GIL.
template <typename Begin>
Call StartCall(const ClientHandle& self, const Scope& into, const Begin& begin) {
  const std::shared_ptr<Client> client = self.Get();
  const WithoutGil unlocked;
  return {begin(*client), into};
}

// Starts `step` with the options given.
Call StartStepOf(const ClientHandle& self, Step step, const nb::dict& given);

// Runs `list`, which gives variables. Returns the call, and a function that gives its result.
template <typename List>
nb::tuple StartListing(const ClientHandle& self, List list) {
  auto listed = std::make_shared<std::vector<VariableInfo>>();
  Call call = self.Run([listed, list = std::move(list)](Client& client) {
    ASSIGN_OR_RETURN(*listed, list(client));
    return absl::OkStatus();
  });
  return nb::make_tuple(
      std::move(call), nb::cpp_function([listed] {
        nb::list rows;
        for (const VariableInfo& info : *listed) {
          rows.append(nb::make_tuple(info.name, NameOf(info.kind), NameOf(info.dtype), info.dims,
                                     info.version, info.trainable));
        }
        return rows;
      }));
}

void BindEdits(nb::class_<ClientHandle>& handle);
void BindPublishing(nb::module_& module, nb::class_<ClientHandle>& handle);
// The calls that only sluice.torch makes.
void BindForTorch(nb::class_<ClientHandle>& handle);
// What sluice.torch needs to look up many tables at once.
void BindLookups(nb::module_& module, nb::class_<ClientHandle>& handle);

}  // namespace sluice::python
