#pragma once

#include "trainer/data/row_format.h"

// Reads CSV, with any delimiter. The arguments of these functions must outlive what they return.
namespace sluice::data {

// `layout` is the first file's.
absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeCsvLearner(const Layout& layout,
                                                              const ReadOptions& options);
std::unique_ptr<RowEncoder> MakeCsvEncoder(const Schema& schema, const Layout& layout);

}  // namespace sluice::data
