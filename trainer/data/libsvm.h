#pragma once

#include "trainer/data/row_format.h"

// Reads rows of the form LABEL INDEX:VALUE INDEX:VALUE... The arguments of these functions must
// outlive what they return.
namespace sluice::data {

bool LooksLikeLibsvm(const TextFile& file);
absl::StatusOr<Layout> DetectLibsvm(const TextFile& file);
// Refuses the flags that name columns.
absl::Status CheckLibsvmFlags(const ReadOptions& options);

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeLibsvmLearner(const ReadOptions& options);
std::unique_ptr<RowEncoder> MakeLibsvmEncoder(const Schema& schema, const Layout& layout);

}  // namespace sluice::data
