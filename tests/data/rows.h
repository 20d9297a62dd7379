#pragma once

#include <ostream>
#include <vector>

#include "tests/support/testing.h"
#include "trainer/data/batch_reader.h"

namespace sluice::data {

// The features of one row.
struct Row {
  bool operator==(const Row&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Row& row) {
    return out << testing::PrintToString(row.dense) << testing::PrintToString(row.ids) << row.label;
  }

  std::vector<float> dense;
  std::vector<int64_t> ids;
  float label = 0;
};

inline void AppendRows(const Batch& batch, std::vector<Row>& rows) {
  const int64_t width = batch.dense.dims()[1];
  const LoD& lod = batch.ids.lod();
  const auto dense = batch.dense.span<float>().begin();
  const auto ids = batch.ids.span<int64_t>().begin();
  for (int64_t i = 0; i < batch.rows; ++i) {
    rows.push_back({{dense + i * width, dense + (i + 1) * width},
                    {ids + lod[1][lod[0][i]], ids + lod[1][lod[0][i + 1]]},
                    batch.labels.span<float>()[i]});
  }
}

inline std::vector<Row> EpochRows(const Dataset& dataset,
                                  const BatchOptions& options = {.shuffle = false},
                                  int64_t epoch = 0) {
  BatchReader reader = test::Must(BatchReader::Create(dataset, options));
  std::vector<Row> rows;
  for (int64_t step = 0; step < reader.steps_per_epoch(); ++step) {
    AppendRows(test::Must(reader.Read(epoch, step)), rows);
  }
  return rows;
}

}  // namespace sluice::data
