#include "trainer/data/row_format.h"

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/csv.h"
#include "trainer/data/libsvm.h"
#include "trainer/data/values.h"

namespace sluice::data {

std::unique_ptr<RowEncoder> MakeEncoder(const Schema& schema, const Layout& layout) {
  return layout.format == Format::kLibsvm ? MakeLibsvmEncoder(schema, layout)
                                          : MakeCsvEncoder(schema, layout);
}

absl::StatusOr<float> EncodeLabel(const Schema& schema, std::string_view cell) {
  if (cell == schema.positives.front()) return 1.0F;
  if (cell == schema.negatives.front()) return 0.0F;
  if (cell.empty()) return InvalidArgument("the label is missing");
  const std::string label = CanonicalLabel(cell);
  if (std::count(schema.positives.begin(), schema.positives.end(), label) > 0) return 1.0F;
  if (std::count(schema.negatives.begin(), schema.negatives.end(), label) > 0) return 0.0F;
  return InvalidArgument("the label ", Quote(cell),
                         " was never seen in training, where positive is ",
                         Quote(absl::StrJoin(schema.positives, ", ")), " and negative is ",
                         Quote(absl::StrJoin(schema.negatives, ", ")));
}

}  // namespace sluice::data
