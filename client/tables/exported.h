#pragma once

#include <string>
#include <vector>

#include "serde/files/weights_writer.h"
#include "sluice/client.h"

namespace sluice {

// Reads what `names` choose, as NameFilter does. Large tables wait in a scratch file for `output`.
// With `for_torch`, all tables do, and the state that trainers keep for resuming is read too.
absl::StatusOr<Weights> ReadWeights(Client& client, const std::string& output,
                                    const std::vector<std::string>& names, bool for_torch);

std::vector<VariableInfo> InfosOf(const std::vector<StreamedTensor>& tensors);

// Writes `weights` without the state that trainers keep for resuming, and returns the file's
// tensors.
absl::StatusOr<std::vector<VariableInfo>> WriteExport(const std::string& path, Weights weights);

}  // namespace sluice
