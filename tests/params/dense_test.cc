#include <cmath>

#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

TEST(Dense, SumsDenseAndSparseGradientsByWeight) {
  auto parameter = NewDense(Filled({3, 2}, 0), Sgd{.lr = 1});
  ASSERT_OK(CheckAndApply(*parameter, {{Rows({2, 0, 2}, Ramp({3, 2}, 1)), 10},
                                       {Must(ConvertFloats(Ramp({3, 2}), DType::kBFloat16)), 0.5},
                                       {Rows({}, LoDTensor()), 1}}));
  EXPECT_EQ(ToFloats(ValueOf(*parameter)), (std::vector<float>{-30, -40.5, -1, -1.5, -62, -82.5}));
}

TEST(Dense, ASumOfDenseAndSparseGradientsNeedsNoCopyOfTheBlock) {
  constexpr int64_t kRows = 6000;
  constexpr int64_t kWidth = 1024;
  auto parameter = Must(DenseBlock::Create(Filled({kRows, kWidth}, 0), 0, kRows, Sgd{.lr = 1},
                                           MemoryBudget(12 * kMiB)));
  const LoDTensor dense = Noise({kRows, kWidth}, 1);
  const Ids ids = {kRows - 1, 0, 2048, 2049};
  ASSERT_OK(CheckAndApply(*parameter, {{dense}, {Rows(ids, Filled({4, kWidth}, 8))}}));
  std::vector<float> expected = ToFloats(dense);
  for (const int64_t id : ids) {
    for (float& sum : std::span(expected).subspan(id * kWidth, kWidth)) sum += 8;
  }
  for (float& value : expected) value = -value;
  EXPECT_TRUE(ToFloats(ValueOf(*parameter)) == expected);
}

TEST(Dense, SumsInTheOrderGiven) {
  // 1e8 + 1 is 1e8 in float32.
  for (const bool sparse : {false, true}) {
    const auto term = [&](float value) {
      return Gradient{sparse ? Variable(Rows({0}, Filled({1}, value))) : Filled({1}, value)};
    };
    auto parameter = NewDense(Filled({1}, 0), Sgd{.lr = 1});
    ASSERT_OK(CheckAndApply(*parameter, {term(1e8), term(1), term(-1e8)}));
    EXPECT_EQ(ToFloats(ValueOf(*parameter))[0], 0);
    ASSERT_OK(CheckAndApply(*parameter, {term(1e8), term(-1e8), term(1)}));
    EXPECT_EQ(ToFloats(ValueOf(*parameter))[0], -1);
  }
}

TEST(Dense, RefusesBadGradients) {
  auto part = Must(DenseBlock::Create(Ramp({4, 2}), 10, 1000, Adam{}, MemoryBudget()));
  EXPECT_ERROR(part->Check(Ramp({2, 4})), kInvalidArgument, "[2, 4]", "[4, 2]");
  EXPECT_ERROR(part->Check(Pattern(DType::kFloat64, {4, 2})), kInvalidArgument, "float64");
  EXPECT_ERROR(part->Check(Filled({4, 2}, NAN)), kInvalidArgument, "NaN");
  EXPECT_ERROR(part->Check(NcclId{}), kInvalidArgument, "NCCL");
  EXPECT_ERROR(part->Check(NoisyRows({10}, 3, 0)), kInvalidArgument, "width 3", "width 2");
  EXPECT_ERROR(part->Check(Rows({10}, Filled({1, 2}, INFINITY))), kInvalidArgument, "infinity");
  EXPECT_ERROR(part->Check(NoisyRows({1000}, 2, 0)), kOutOfRange,
               "row 1000 is outside height 1000");
  EXPECT_ERROR(part->Lookup(std::vector<int64_t>{14}, false, NoThreads()), kOutOfRange, "[10, 14)");
  EXPECT_TRUE(Same(Must(part->Lookup(std::vector<int64_t>{13, 10, 13}, true, NoThreads())),
                   Floats({6, 7, 0, 1, 6, 7}, {3, 2})));
  EXPECT_ERROR(DenseBlock::Create(Filled({1}, NAN), 0, 1, Sgd{}, MemoryBudget()), kInvalidArgument,
               "initial value");
}

TEST(Dense, TakesScalarsAndEmptyShapes) {
  for (const Optimizer& optimizer : AllOptimizers()) {
    for (const Dims& dims : {Dims{}, Dims{0, 3}, Dims{3, 0}}) {
      auto parameter = NewDense(Filled(dims, 1), optimizer);
      ASSERT_OK(CheckAndApply(*parameter, {{Filled(dims, 1)}}));
      EXPECT_EQ(ValueOf(*parameter).dims(), dims);
      EXPECT_THAT(ToFloats(ValueOf(*parameter)), ::testing::Each(::testing::Lt(1)));
    }
  }
}

TEST(Dense, WritesInPlaceUnlessAReaderHoldsTheVersion) {
  auto parameter = NewDense(Ramp({4, 2}), Sgd{.lr = 1});
  const std::byte* address = ValueOf(*parameter).buffer().data();
  ASSERT_OK(CheckAndApply(*parameter, {{Filled({4, 2}, 1)}}));
  const LoDTensor first = ValueOf(*parameter);
  EXPECT_EQ(first.buffer().data(), address);
  ASSERT_OK(CheckAndApply(*parameter, {{Filled({4, 2}, 1)}}));
  const LoDTensor second = ValueOf(*parameter);
  ASSERT_OK(CheckAndApply(*parameter, {{Rows({0, 1, 2, 3}, Filled({4, 2}, 1))}}));
  EXPECT_TRUE(Same(first, Ramp({4, 2}, -1)));
  EXPECT_TRUE(Same(second, Ramp({4, 2}, -2)));
  EXPECT_TRUE(Same(ValueOf(*parameter), Ramp({4, 2}, -3)));
}

TEST(Dense, ConvertsOnceAVersionForAllReaders) {
  auto parameter = NewDense(Ramp({8}), Adam{});
  const LoDTensor half = Must(parameter->Read(DType::kFloat16));
  EXPECT_EQ(Must(parameter->Read(DType::kFloat16)).buffer().data(), half.buffer().data());
  ASSERT_OK(parameter->Add(std::vector<Gradient>{{Filled({8}, 4), 0.5}}, NoThreads()));
  EXPECT_TRUE(Same(Must(ConvertFloats(half, DType::kFloat32)), Ramp({8})));
  EXPECT_TRUE(Same(Must(ConvertFloats(Must(parameter->Read(DType::kFloat16)), DType::kFloat32)),
                   Ramp({8}, 2)));
}

TEST(Dense, AStepWithoutMemoryChangesNothing) {
  const MemoryBudget budget(3500);
  auto parameter = Must(DenseBlock::Create(Ramp({250}), 0, 250, Adam{}, budget));
  {
    const DenseSnapshot held = parameter->Snapshot();
    EXPECT_ERROR(CheckAndApply(*parameter, {{Filled({250}, 1)}}), kResourceExhausted, "more");
    EXPECT_EQ(parameter->steps(), 0);
    EXPECT_TRUE(Same(ValueOf(*parameter), Ramp({250})));
  }
  EXPECT_OK(CheckAndApply(*parameter, {{Filled({250}, 1)}}));
  parameter.reset();
  EXPECT_EQ(budget.used(), 0);
}

constexpr int64_t kTallHeight = 9001;
constexpr int64_t kTallWidth = 17;

// The part of each kind of step that falls in rows [begin, end).
void StepPart(Parameter& part, int64_t begin, int64_t end, uint64_t step, ThreadPool& pool) {
  const LoDTensor dense = SliceRows(Noise({kTallHeight, kTallWidth}, step), begin, end);
  std::vector<int64_t> ids;
  for (int64_t row = begin; row < end; ++row) {
    if (Mix(row + step) % 16 != 0) ids.push_back(row);
  }
  const Gradient sparse{Rows(ids, Filled({std::ssize(ids), kTallWidth}, 0.3)), 0.7};
  // In the first kind, only one part gets a row.
  std::vector<std::vector<Gradient>> kinds = {
      {}, {{dense, 0.3}}, {sparse, sparse}, {sparse, {dense}}};
  if (begin == 0) kinds[0] = {{NoisyRows({0}, kTallWidth, step)}};
  for (const auto& gradients : kinds) ASSERT_OK(CheckAndApply(part, gradients, pool));
}

TEST(Dense, ASnapshotResumesWithTheSameBitsOnAnySplitAndThreadCount) {
  ThreadPool threads(3);
  for (const Optimizer& optimizer : AllOptimizers()) {
    auto whole = NewDense(Noise({kTallHeight, kTallWidth}, 0), optimizer);
    StepPart(*whole, 0, kTallHeight, 1, threads);
    whole->SetLearningRate(0.05);
    const DenseSnapshot saved = whole->Snapshot();
    StepPart(*whole, 0, kTallHeight, 2, threads);

    std::vector<DenseSnapshot> parts;
    for (const auto& [begin, end] : {std::pair{334, 9001}, {0, 333}, {333, 334}}) {
      auto part = Must(DenseBlock::Restore({&saved, 1}, begin, end, MemoryBudget()));
      StepPart(*part, begin, end, 2, NoThreads());
      parts.push_back(part->Snapshot());
    }
    auto joined = Must(DenseBlock::Restore(parts, 0, kTallHeight, MemoryBudget()));
    for (auto* parameter : {joined.get(), whole.get()}) {
      StepPart(*parameter, 0, kTallHeight, 3, threads);
    }
    EXPECT_TRUE(Same(ValueOf(*joined), ValueOf(*whole))) << Describe(optimizer);

    parts.pop_back();
    EXPECT_ERROR(DenseBlock::Restore(parts, 0, 400, MemoryBudget()), kInvalidArgument, "row 333");
    parts.push_back(saved);
    EXPECT_ERROR(DenseBlock::Restore(parts, 0, 400, MemoryBudget()), kInvalidArgument, "step");
  }
}

}  // namespace
}  // namespace sluice::test
