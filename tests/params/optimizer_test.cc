#include <hwy/targets.h>

#include <cmath>
#include <fstream>
#include <iterator>
#include <map>

#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

template <typename Body>
void OnEveryInstructionSet(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

std::vector<float> RecordedByTorch(const std::string& key) {
  std::ifstream file(SLUICE_TORCH_STEPS);
  for (std::string word; file >> word;) {
    if (word == key) return {std::istream_iterator<float>(file), std::istream_iterator<float>()};
  }
  return {};
}

// The run of record_torch.py.
void ExpectTorchsWeights(const std::string& name, const Optimizer& optimizer, bool sparse) {
  auto parameter = NewDense(Noise({4, 9}, 0), optimizer);
  for (uint64_t step = 1; step <= 100; ++step) {
    if (step == 50)
      parameter->SetLearningRate(std::visit([](auto o) { return o.lr; }, optimizer) / 2);
    std::vector<int64_t> listed(3);
    for (int i = 0; i < 3; ++i) listed[i] = Mix(step * 3 + i) % 4;
    ASSERT_OK(CheckAndApply(
        *parameter, {{sparse ? Variable(NoisyRows(listed, 9, step)) : Noise({4, 9}, step)}}));
    if (step != 10 && step != 100) continue;
    const std::string key = Cat(name, sparse ? "/sparse/" : "/dense/", step);
    EXPECT_THAT(ToFloats(ValueOf(*parameter)), Pointwise(FloatNear(1e-6), RecordedByTorch(key)))
        << key;
  }
}

TEST(Optimizer, MatchesPyTorchOver100RandomSteps) {
  const std::map<std::string, Optimizer> cases = {
      {"sgd", Sgd{.lr = 0.05}},
      {"sgd_decay", Sgd{.lr = 0.05, .weight_decay = 0.1}},
      {"momentum", Sgd{.lr = 0.01, .momentum = 0.9}},
      {"nesterov", Sgd{.lr = 0.01, .momentum = 0.9, .nesterov = true, .weight_decay = 0.1}},
      {"adagrad", Adagrad{.lr = 0.1}},
      {"adagrad_started", Adagrad{.lr = 0.1, .eps = 0.01, .initial_accumulator = 0.5}},
      {"adam", Adam{.lr = 0.01}},
      {"adam_decay",
       Adam{.lr = 0.01, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.1}},
      {"adamw", AdamW{.lr = 0.01, .weight_decay = 0.1}},
      {"fluid_adam", Adam{.lr = 0.01, .eps = 0.01, .fluid_epsilon = true}}};
  for (const auto& [name, optimizer] : cases) {
    ExpectTorchsWeights(name, optimizer, /*sparse=*/false);
    ExpectTorchsWeights(name, optimizer, /*sparse=*/true);
  }
}

// Paddle's sparse optimizer tests: the weights of an absent row, then of gradients 1, 2 and 4.
// Paddle moves absent rows too unless it is lazy, which a dense zero gradient does here.
void ExpectPaddlesWeights(const Optimizer& optimizer, const std::vector<float>& state,
                          uint64_t steps, bool lazy, const std::vector<float>& expected) {
  DenseSnapshot start{optimizer, steps, 0, 10, Filled({10, 12}, 5)};
  for (const float value : state) start.state.push_back(Filled({10, 12}, value));
  auto parameter = Must(DenseBlock::Restore({&start, 1}, 0, 10, MemoryBudget()));
  const LoDTensor values = Filled({4, 12}, 1);
  values.span<float>()[0] = 2;
  values.span<float>()[2 * 12 + 8] = 4;
  std::vector<Gradient> gradients = {{Rows({0, 5, 7, 5}, values)}};
  if (!lazy) gradients.push_back({Filled({10, 12}, 0)});
  ASSERT_OK(CheckAndApply(*parameter, gradients));
  const std::vector<float> p = ToFloats(ValueOf(*parameter));
  EXPECT_THAT((std::vector{p[12], p[1], p[0], p[7 * 12 + 8]}), Pointwise(FloatNear(1e-6), expected))
      << Describe(optimizer);
  EXPECT_EQ(p[5 * 12], p[0]) << "a row listed twice is merged first";
}

TEST(Optimizer, MatchesPaddlesTestValues) {
  ExpectPaddlesWeights(Sgd{.lr = 2}, {}, 0, true, {5, 3, 1, -3});
  ExpectPaddlesWeights(Sgd{.lr = 2, .momentum = 1}, {1}, 0, false, {3, 1, -1, -5});
  ExpectPaddlesWeights(Sgd{.lr = 2, .momentum = 1, .nesterov = true}, {1}, 0, false,
                       {3, -1, -5, -13});
  ExpectPaddlesWeights(Adagrad{.lr = 2, .eps = 2}, {2}, 0, true, {5, 4.464102, 4.101021, 3.718491});
  const Adam adam{.lr = 2, .beta1 = 0.78, .beta2 = 0.836, .eps = 1e-4, .fluid_epsilon = true};
  ExpectPaddlesWeights(adam, {5, 5}, 9, false, {1.200965, 1.063144, 1.069526, 1.350384});
  ExpectPaddlesWeights(adam, {5, 5}, 9, true, {5, 1.063144, 1.069526, 1.350384});
}

TEST(Optimizer, FtrlFollowsItsFormula) {
  for (const double power : {0.5, 0.3}) {
    const Ftrl ftrl{.lr = 0.01, .l1 = 0.1, .l2 = 0.2, .lr_power = -power};
    const DenseSnapshot start{
        ftrl, 0, 0, 21, Noise({21}, 0), {Filled({21}, 0.1), Filled({21}, 0.1)}};
    auto parameter = Must(DenseBlock::Restore({&start, 1}, 0, 21, MemoryBudget()));
    std::vector<float> p = ToFloats(start.value);
    std::vector<double> s(21, 0.1f), z(21, 0.1f);
    for (int step = 1; step <= 100; ++step) {
      const std::vector<float> g = ToFloats(Noise({21}, step));
      ASSERT_OK(CheckAndApply(*parameter, {{Floats(g, {21})}}));
      for (int i = 0; i < 21; ++i) {
        const double before = std::pow(s[i], power);
        const double after = std::pow(s[i] += g[i] * g[i], power);
        z[i] += g[i] - p[i] * (after - before) / ftrl.lr;
        const double excess = std::max(0.0, std::abs(z[i]) - ftrl.l1);
        p[i] = -std::copysign(excess, z[i]) / (after / ftrl.lr + 2 * ftrl.l2);
      }
    }
    EXPECT_THAT(ToFloats(ValueOf(*parameter)), Pointwise(FloatNear(1e-6), p));
  }
}

TEST(Optimizer, FtrlStaysFiniteAtItsDivisionsByZero) {
  auto parameter = NewDense(Filled({2}, 1), Ftrl{});
  ASSERT_OK(CheckAndApply(*parameter, {{Floats({0, 1e-30}, {2})}}));
  EXPECT_EQ(ToFloats(ValueOf(*parameter)), (std::vector<float>{0, 0}));
  parameter->SetLearningRate(0);
  ASSERT_OK(CheckAndApply(*parameter, {{Filled({2}, 1)}}));
  EXPECT_EQ(ToFloats(ValueOf(*parameter)), (std::vector<float>{0, 0}));
}

TEST(Optimizer, RowWiseAdagradFollowsItsFormula) {
  constexpr int kWidth = 19;
  auto parameter = NewDense(Noise({3, kWidth}, 0), Adagrad{.lr = 0.1, .row_wise = true});
  EXPECT_EQ(parameter->bytes(), 3 * (kWidth + 1) * sizeof(float));
  std::vector<float> p = ToFloats(Noise({3, kWidth}, 0));
  std::vector<double> squares(3);
  for (int step = 1; step <= 100; ++step) {
    const std::vector<float> g = ToFloats(Noise({3, kWidth}, step));
    ASSERT_OK(CheckAndApply(*parameter, {{Floats(g, {3, kWidth})}}));
    for (size_t i = 0; i < g.size(); ++i) squares[i / kWidth] += g[i] * g[i] / kWidth;
    for (size_t i = 0; i < g.size(); ++i) p[i] -= 0.1 * g[i] / std::sqrt(squares[i / kWidth]);
  }
  EXPECT_THAT(ToFloats(ValueOf(*parameter)), Pointwise(FloatNear(1e-6), p));
}

TEST(Optimizer, EveryInstructionSetGivesTheSameBits) {
  for (const Optimizer& optimizer : AllOptimizers()) {
    const auto train = [&] {
      const LoDTensor initial = Filled({40, 37}, 0);
      InitialRow({.width = 40 * 37, .init_scale = 1}, -5, initial.span<float>().data());
      auto parameter = NewDense(initial, optimizer);
      for (int step = 1; step <= 3; ++step) {
        const Gradient dense{Noise({40, 37}, step), 0.3};
        const Gradient half{Must(ConvertFloats(Noise({40, 37}, 9 + step), DType::kFloat16)), 0.7};
        const Gradient sparse{NoisyRows({7, step, 7}, 37, step), 0.1};
        for (const std::vector<Gradient>& gradients :
             {std::vector{dense}, {dense, half}, {sparse}, {sparse, half}}) {
          EXPECT_OK(CheckAndApply(*parameter, gradients));
        }
      }
      return ValueOf(*parameter);
    };
    const LoDTensor expected = train();
    OnEveryInstructionSet([&] { EXPECT_TRUE(Same(train(), expected)) << Describe(optimizer); });
  }
}

TEST(Optimizer, BadSettingsAreRefusedByName) {
  for (const Optimizer& optimizer : AllOptimizers()) EXPECT_OK(CheckOptimizer(optimizer));
  EXPECT_ERROR(CheckOptimizer(Sgd{.lr = -1}), kInvalidArgument, "sgd", "lr is -1");
  EXPECT_ERROR(CheckOptimizer(Sgd{.lr = NAN}), kInvalidArgument, "lr is nan");
  EXPECT_ERROR(CheckOptimizer(Sgd{.nesterov = true}), kInvalidArgument, "momentum");
  EXPECT_ERROR(CheckOptimizer(AdamW{.beta2 = 1}), kInvalidArgument, "adamw", "beta2", "below 1");
  EXPECT_ERROR(CheckOptimizer(Adagrad{.eps = 0}), kInvalidArgument, "eps");
  EXPECT_ERROR(CheckOptimizer(Ftrl{.lr_power = 0.5}), kInvalidArgument, "lr_power");
  EXPECT_EQ(Describe(Sgd{.lr = 0.5, .momentum = 0.9, .nesterov = true}),
            "sgd(lr=0.5, momentum=0.9, weight_decay=0, nesterov)");
}

struct HalfType {
  DType dtype;
  int fraction_bits;
  int bias;
  int infinity;

  // Continues the finite values at `infinity`, which is how rounding treats it.
  double Value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - (std::max(exponent - 1, 0) << fraction_bits);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr std::array kHalfTypes = {HalfType{DType::kFloat16, 10, 15, 0x7c00},
                                   HalfType{DType::kBFloat16, 7, 127, 0x7f80}};

LoDTensor Halves(DType dtype, std::vector<int16_t> bits) {
  const LoDTensor raw = LoDTensor::FromVector(std::move(bits));
  return Must(LoDTensor::Wrap(dtype, raw.dims(), raw.buffer()));
}

TEST(ConvertFloats, IsExactForEveryHalfAndRoundsEveryTieToEven) {
  for (const HalfType& type : kHalfTypes) {
    std::vector<float> exact, inexact = {INFINITY, -3.4e38, NAN};
    std::vector<int16_t> halves, rounded(3, type.infinity);
    rounded[1] |= 0x8000;
    rounded[2] = 0x7fff;
    for (int bits = 0; bits < type.infinity; ++bits) {
      const float sign = bits % 3 == 0 ? -1 : 1;
      const int half = bits | (sign < 0 ? 0x8000 : 0);
      exact.push_back(sign * type.Value(bits));
      halves.push_back(half);
      const float tie = sign * (type.Value(bits) + type.Value(bits + 1)) / 2;
      inexact.insert(inexact.end(),
                     {std::nextafter(tie, 0.0f), tie, std::nextafter(tie, sign * INFINITY)});
      for (const int nearest : {half, half + half % 2, half + 1}) rounded.push_back(nearest);
    }
    OnEveryInstructionSet([&] {
      const LoDTensor floats = LoDTensor::FromVector(exact);
      EXPECT_TRUE(Same(Must(ConvertFloats(Halves(type.dtype, halves), DType::kFloat32)), floats));
      EXPECT_TRUE(Same(Must(ConvertFloats(floats, type.dtype)), Halves(type.dtype, halves)));
      const LoDTensor narrow = Must(ConvertFloats(LoDTensor::FromVector(inexact), type.dtype));
      EXPECT_TRUE(Same(narrow, Halves(type.dtype, rounded)));
      const std::vector<float> wide = ToFloats(Must(ConvertFloats(narrow, DType::kFloat32)));
      EXPECT_TRUE(wide[0] == INFINITY && wide[1] == -INFINITY && std::isnan(wide[2]));
    });
  }
  EXPECT_ERROR(ConvertFloats(Filled({1}, 0), DType::kInt32), kInvalidArgument, "int32");
}

TEST(AllFinite, FindsOneBadElementAnywhere) {
  OnEveryInstructionSet([] {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      EXPECT_TRUE(AllFinite(Must(ConvertFloats(Filled({77}, -65504), dtype))));
      for (int i = 0; i < 77; ++i) {
        const LoDTensor values = Noise({77}, i);
        values.span<float>()[i] = std::array<float, 3>{NAN, INFINITY, -INFINITY}[i % 3];
        EXPECT_FALSE(AllFinite(Must(ConvertFloats(values, dtype)))) << NameOf(dtype) << " " << i;
      }
    }
  });
}

}  // namespace
}  // namespace sluice::test
