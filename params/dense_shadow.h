#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "params/dense_snapshot.h"
#include "params/gradient.h"
#include "params/kernels.h"

namespace sluice {

// The next step of a dense block, worked out beside the block while its gradients still arrive. It
// has new memory for the weights and for the optimizer's state, and changes nothing by itself. The
// block adopts it in place of stepping only if it Matches, so a wrong guess costs time alone.
class DenseShadow {
 public:
  // Whether a step by these gradients can be worked out range by range.
  static bool Suits(const DenseSnapshot& from, std::span<const Gradient> gradients);
  // Requires that it Suits. The gradients' bytes need not be there yet.
  static absl::StatusOr<std::shared_ptr<DenseShadow>> Create(const DenseSnapshot& from,
                                                             std::vector<Gradient> gradients,
                                                             const MemoryBudget& budget);

  // Steps on elements [begin, end), each of them once. Several ranges may run at a time.
  void Step(int64_t begin, int64_t end);

  // Whether it is complete, and is what that step would give, bit for bit.
  bool Matches(const DenseSnapshot& from, std::span<const Gradient> gradients) const;
  // The weights, and then the optimizer's state.
  const params::Tensors& results() const { return results_; }

 private:
  DenseShadow(const DenseSnapshot& from, std::vector<Gradient> gradients);

  const params::Rule rule_;
  // Holding these keeps their bytes as they are, and their addresses from being used again.
  const params::Tensors sources_;
  const std::vector<Gradient> gradients_;
  std::vector<params::Term> terms_;
  params::Tensors results_;
  std::atomic<int64_t> stepped_ = 0;
};

}  // namespace sluice
