#include "executor/ops/row_initializer.h"

#include "params/table.h"

namespace sluice::ops {

std::function<void(int64_t id, float* row)> ServerRowInitializer(const TableOptions& options) {
  return [options](int64_t id, float* row) { InitialRow(options, id, row); };
}

}  // namespace sluice::ops
