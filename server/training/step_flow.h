#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/training/applier.h"
#include "server/training/arriving_push.h"

namespace sluice {

// New weights on their way to a trainer, before the step that gives them has applied. Thread-safe.
class EarlyAnswer {
 public:
  struct Value {
    // In the request's list of pulls.
    uint32_t index;
    NamedVariable variable;
  };
  // Starts one whose values are not worked out yet. It only queues, and may return null.
  using Begin = std::function<std::shared_ptr<EarlyAnswer>(std::vector<Value>)>;

  virtual ~EarlyAnswer() = default;

  // These two only queue. `which` counts the answer's own values, and the range is in bytes.
  virtual void Release(size_t which, uint64_t offset, uint64_t size) = 0;
  virtual void Abandon() = 0;
  // Sends what is queued, and may break the link. Hold no lock.
  virtual void Flush() = 0;
};

// A push that ends a trainer's step, as the StepStream knows it.
struct StreamedPush {
  uint64_t id = 0;
  int64_t samples = 0;
  // The large dense ones.
  std::vector<ArrivingPush::Part> gradients;
  // The index of each pull, by name, if the trainer takes early answers.
  std::map<std::string, uint32_t> pulls;
  EarlyAnswer::Begin begin_answer;
  // The offset and size of each range of its payload that has landed.
  std::vector<std::pair<uint64_t, uint64_t>> arrived;
};

// The shadows and early answers for one set of pushes, one from each trainer. Thread-safe.
class StepFlow {
 public:
  // Null if no block can be streamed. Some push must have nothing of its payload yet.
  static std::shared_ptr<StepFlow> Start(const std::map<int, StreamedPush>& pushes,
                                         Variables& variables, const MemoryBudget& budget);

  // Steps on what is now there from every trainer, and sends the results. Hold no lock.
  void OnArrived(int rank, uint64_t offset, uint64_t size);

  // As in EarlyAnswer, for all of them.
  void Abandon();
  void Flush();

  Applier::Shadows shadows() const;

 private:
  struct Block {
    ParameterPtr parameter;
    std::shared_ptr<DenseShadow> shadow;
    // For each span of elements, how many have not come, over all trainers.
    std::vector<std::atomic<int64_t>> missing;
    // Each answer that has the block, and as which of its values.
    std::vector<std::pair<EarlyAnswer*, size_t>> readers;
  };
  // A trainer's gradients for the blocks, and the index of each one's block.
  struct Source {
    std::vector<ArrivingPush::Part> parts;
    std::vector<size_t> blocks;
  };

  // Returns false if `parameter` is null, does not suit, or finds no room for a shadow.
  bool AddBlock(const ParameterPtr& parameter, const std::vector<Gradient>& gradients,
                const MemoryBudget& budget);
  void BeginAnswer(const StreamedPush& push);
  // Returns whether it has released anything.
  bool Count(int rank, uint64_t offset, uint64_t size);

  // None of these changes after Start.
  std::vector<Block> blocks_;
  std::map<int, Source> sources_;
  std::vector<std::shared_ptr<EarlyAnswer>> answers_;
};

}  // namespace sluice
