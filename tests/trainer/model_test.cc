#include "trainer/learn/model.h"

#include <cmath>
#include <set>

#include "serde/files/tensor_file.h"
#include "tests/support/testing.h"
#include "trainer/data/click_log.h"
#include "trainer/learn/model_file.h"
#include "trainer/learn/score.h"

namespace sluice::trainer {
namespace {

using test::Must;

// The loss and the gradients of a small model on one batch, with the rows as a plain variable.
class Gradients {
 public:
  Gradients(const data::Dataset& dataset, Place place)
      : model_(Must(InitialModel({dataset.schema(), 3, {5, 4}, 1}))) {
    input_ = Must(MakeInput(Must(Must(data::BatchReader::Create(dataset, {})).Read(0, 0)), 1));
    const int64_t ids = std::get<LoDTensor>(input_.feeds[0].variables[0].value).numel();
    model_.dense.push_back({kRows, test::Filled({ids, 4}, 0)});
    ExecutorOptions options{.places = {place},
                            .program = ForwardProgram(model_.architecture),
                            .loss = kLoss,
                            .host_variables = {kIds}};
    Append(options.program, BackwardProgram(model_.architecture));
    float angle = 0;
    for (const Parameter& parameter : model_.dense) {
      for (float& value : parameter.value.span<float>()) value += 0.3F * std::sin(angle += 1);
      options.scope.Set(parameter.name, parameter.value);
    }
    executor_ = Must(ParallelExecutor::Create(std::move(options)));
  }

  void ExpectFiniteDifferences() {
    constexpr float kNudge = 2e-3;
    int checked = 0;
    int at_kinks = 0;
    for (const Parameter& parameter : model_.dense) {
      const std::vector<float> slopes =
          Fetch(GradientOf(parameter.name == kRows ? kTable : parameter.name));
      ASSERT_EQ(slopes.size(), parameter.value.numel());
      EXPECT_THAT(slopes, testing::Contains(testing::Not(testing::FloatNear(0, 2e-3))));
      for (size_t i = 0; i < slopes.size(); ++i) {
        float& weight = parameter.value.span<float>()[i];
        const float original = weight;
        weight = original + kNudge;
        const float above = Fetch(kLoss)[0];
        const std::vector<bool> active = ActiveUnits();
        weight = original - kNudge;
        const float below = Fetch(kLoss)[0];
        const bool smooth = ActiveUnits() == active;
        weight = original;
        ++(smooth ? checked : at_kinks);
        if (!smooth) continue;  // A ReLU switches in between, so the difference is no slope.
        EXPECT_NEAR(slopes[i], (above - below) / (2 * kNudge), 1e-4) << parameter.name << " " << i;
      }
    }
    EXPECT_LT(at_kinks, checked / 20);
  }

 private:
  std::vector<bool> ActiveUnits() {
    std::vector<bool> active;
    for (const char* layer : {"hidden0", "hidden1"}) {
      for (const float value : Fetch(layer)) active.push_back(value > 0);
    }
    return active;
  }

  std::vector<float> Fetch(const std::string& name) {
    const Variable value = Must(executor_->Run(input_.feeds, {name}))[0][0];
    const auto* rows = std::get_if<SelectedRows>(&value);
    return test::ToFloats(rows != nullptr ? rows->value() : std::get<LoDTensor>(value));
  }

  Model model_;
  StepInput input_;
  std::optional<ParallelExecutor> executor_;
};

// Columns of single ids, and sequences that repeat ids or are empty.
void ExpectRightGradients(Place place) {
  const std::string libsvm = "1 3:1 7:1 900000:1\n0\n0 3:1\n1 7:1 12:1\n0 12:1 900000:1\n";
  for (const data::Dataset& dataset :
       {Must(data::Dataset::Parse("clicks", data::GenerateClickLog(0, 9))),
        Must(data::Dataset::Parse("sparse", libsvm, {.format = data::Format::kLibsvm}))}) {
    Gradients(dataset, place).ExpectFiniteDifferences();
  }
}

TEST(Model, GradientsMatchFiniteDifferences) { ExpectRightGradients(Place::Host()); }

TEST(GpuModel, GradientsMatchFiniteDifferences) {
  SKIP_WITHOUT_GPU();
  ExpectRightGradients(Place::Cuda());
}

TEST(Measure, CountsATieAsHalfAPair) {
  const Metrics metrics = Measure({{2, true}, {1, false}, {1, true}, {-1, false}});
  EXPECT_EQ(metrics.accuracy, 0.75);
  EXPECT_EQ(metrics.auc, 3.5 / 4);
  EXPECT_NEAR(metrics.logloss, (0.126928 + 1.313262 + 2 * 0.313262) / 4, 1e-6);
  EXPECT_EQ(Measure({{2, true}, {1, true}}).auc, std::nullopt);
  EXPECT_EQ(Measure({{-1000, true}}).logloss, 1000);
}

Model TinyModel() {
  Model model = Must(InitialModel({Must(data::OpenClickLog(50, 5)).train.schema(), 2, {3}, 9}));
  model.table = Must(SelectedRows::Create({4, 8}, 0, test::Ramp({2, 3})));
  return model;
}

TEST(ModelFile, TheDigestCoversEveryWeightAndId) {
  Model model = TinyModel();
  std::set<std::string> digests = {Digest(model), Digest(TinyModel())};
  EXPECT_EQ(digests.size(), 1);
  model.table = Must(SelectedRows::Create({4, 9}, 0, model.table.value()));
  EXPECT_TRUE(digests.insert(Digest(model)).second);
  model.dense.push_back({"", model.table.value()});
  const std::vector<Parameter> all = model.dense;
  model.dense.pop_back();
  for (const Parameter& parameter : all) {
    parameter.value.span<float>().back() += 1;
    EXPECT_TRUE(digests.insert(Digest(model)).second) << parameter.name;
  }
}

TEST(ModelFile, RefusesAFileThatIsNotItsModel) {
  const test::TempDir folder;
  const std::string path = folder / "m.safetensors";
  ASSERT_OK(WriteTensorFile(path, {{"w", test::Ramp({2})}}));
  EXPECT_ERROR(LoadModel(path), kInvalidArgument, path, "not a model");

  Model model = TinyModel();
  model.dense[1].value = test::Ramp({1, 4});
  ASSERT_OK(SaveModel(model, path));
  EXPECT_ERROR(LoadModel(path), kInvalidArgument, "layer0.bias", "[1, 4]", "[1, 3]");
}

}  // namespace
}  // namespace sluice::trainer
