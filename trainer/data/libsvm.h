#pragma once

#include "trainer/data/row_format.h"

// Rows of the form LABEL INDEX:VALUE INDEX:VALUE... What these return refers to their arguments.
namespace sluice::data {

bool LooksLikeLibsvm(const TextFile& file);
absl::StatusOr<Layout> DetectLibsvm(const TextFile& file);

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeLibsvmLearner(const ReadOptions& options);
std::unique_ptr<RowEncoder> MakeLibsvmEncoder(const Schema& schema, const Layout& layout);

}  // namespace sluice::data
