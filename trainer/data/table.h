#pragma once

#include "trainer/data/row_format.h"

// CSV and its relatives. What these return refers to their arguments.
namespace sluice::data {

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeTableLearner(const Layout& layout,
                                                                const ReadOptions& options);
std::unique_ptr<RowEncoder> MakeTableEncoder(const Schema& schema, const Layout& layout);

}  // namespace sluice::data
