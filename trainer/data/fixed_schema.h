#pragma once

#include "trainer/data/layout.h"

namespace sluice::data {

// A model keeps its schema when it is trained further, so the flags that shape a schema can only
// repeat what it says. Fails, naming the flag, if one asks for something else. Column indexes count
// in `layout`, which has been matched to `schema`.
absl::Status CheckFlagsFit(const Schema& schema, const Layout& layout, const ReadOptions& options);

}  // namespace sluice::data
