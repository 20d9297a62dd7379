#include <Eigen/Core>

#include "executor/ops/device.h"

namespace sluice::ops {
namespace {

template <int kOrder>
auto EigenView(Matrix matrix) {
  using Dense = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
  return Eigen::Map<Dense>(matrix.data, matrix.rows, matrix.columns);
}

}  // namespace

void MultiplyWithEigen(Matrix a, Matrix b, Matrix product) {
  auto result = EigenView<Eigen::RowMajor>(product);
  if (a.transposed) {
    result.noalias() = EigenView<Eigen::ColMajor>(a) * EigenView<Eigen::RowMajor>(b);
  } else if (b.transposed) {
    result.noalias() = EigenView<Eigen::RowMajor>(a) * EigenView<Eigen::ColMajor>(b);
  } else {
    result.noalias() = EigenView<Eigen::RowMajor>(a) * EigenView<Eigen::RowMajor>(b);
  }
}

}  // namespace sluice::ops
