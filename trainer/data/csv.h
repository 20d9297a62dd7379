#pragma once

#include "trainer/data/row_format.h"

// CSV and its relatives. What these return refers to their arguments.
namespace sluice::data {

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeCsvLearner(const Layout& layout,
                                                              const ReadOptions& options);
std::unique_ptr<RowEncoder> MakeCsvEncoder(const Schema& schema, const Layout& layout);

}  // namespace sluice::data
