#pragma once

// What the parts of sluice._native.Client share.

#include "client/training/step.h"
#include "python/native/binding.h"
#include "sluice/client.h"

namespace sluice::python {

using ClientHandle = Handle<Client>;
using Names = std::vector<std::string>;

Optimizer OptimizerOf(const nb::dict& given);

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
// The calls that only sluice.torch makes.
void BindForTorch(nb::class_<ClientHandle>& handle);
// What sluice.torch needs to look up many tables at once.
void BindLookups(nb::module_& module, nb::class_<ClientHandle>& handle);

}  // namespace sluice::python
