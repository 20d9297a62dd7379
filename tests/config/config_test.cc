#include "server/config/config.h"

#include <fstream>

#include "serde/files/tensor_file.h"
#include "sluice/client.h"
#include "sluice/server.h"
#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

class Config : public ::testing::Test {
 protected:
  Config() {
    const LoDTensor half = Must(ConvertFloats(Ramp({4, 2}, 10), DType::kFloat16));
    EXPECT_OK(WriteTensorFile(folder_ / "init.safetensors", {{"w", Ramp({4, 2})}, {"h", half}}));
    EXPECT_OK(WriteTensorFile(folder_ / "ids.npy", {{"ids", Pattern(DType::kInt64, {3})}}));
  }

  std::string Write(const std::string& text) {
    std::ofstream(folder_ / "ps.toml") << text;
    return folder_ / "ps.toml";
  }

  absl::StatusOr<ServerConfig> Parse(const std::string& text) {
    return ReadServerConfig(Write(text), kMiB);
  }

  const TempDir folder_;
};

TEST_F(Config, TheExampleSaysWhatItSeemsTo) {
  const ServerConfig config = Must(ReadServerConfig(SLUICE_EXAMPLE_CONFIG, kMiB));
  ASSERT_EQ(config.variables.size(), 2);
  EXPECT_EQ(config.variables[0].name, "fc.w.block0");
  EXPECT_TRUE(Same(config.variables[0].value, Filled({334, 64}, 0.01)));
  EXPECT_EQ(config.variables[0].optimizer, Optimizer(Adam{.fluid_epsilon = true}));
  EXPECT_TRUE(Same(config.variables[1].value, Filled({64}, 0)));
  EXPECT_EQ(config.variables[1].optimizer, Optimizer(Sgd{.lr = 0.1, .momentum = 0.9}));
  EXPECT_EQ(config.tables.at(0).options,
            (TableOptions{.width = 16,
                          .optimizer = Adagrad{.lr = 0.05, .row_wise = true},
                          .admit_after = 2,
                          .max_bytes = 1'000'000'000,
                          .when_full = TableOptions::WhenFull::kEvict}));
}

TEST_F(Config, ValuesComeFromFilesBesideIt) {
  const ServerConfig config = Must(Parse(R"(variables = [
      {name = "w", file = "init.safetensors", dims = [4, 2]},
      {name = "h.block1", file = "init.safetensors", tensor = "h", rows = [1, 3], optimizer = {type = "ftrl", l1 = 1}},
      {name = "run/ids", file = "ids.npy"},
      {name = "scalar", dims = [], value = 3}])"));
  ASSERT_EQ(config.variables.size(), 4);
  EXPECT_TRUE(Same(config.variables[0].value, Ramp({4, 2})));
  EXPECT_FALSE(config.variables[0].optimizer);
  EXPECT_TRUE(Same(config.variables[1].value, Ramp({2, 2}, 12)));
  EXPECT_EQ(config.variables[1].optimizer, Optimizer(Ftrl{.l1 = 1}));
  EXPECT_TRUE(Same(config.variables[2].value, Pattern(DType::kInt64, {3})));
  EXPECT_TRUE(Same(config.variables[3].value, Filled({}, 3)));
}

TEST_F(Config, MistakesAreRefusedByLineAndName) {
  const std::string w = "[[variables]]\nname = 'w'\n";
  const std::string from_file = w + "file = 'init.safetensors'\n";
  const std::string emb = "[[tables]]\nname = 'emb'\nwidth = 4\n";
  const std::string sgd = "optimizer = {type = 'sgd'}\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[[variable]]", "line 1: unknown key \"variable\""},
      {"[variables]", "[[variables]]"},
      {"\n\nname = ", "line 3"},
      {"\xff\xfe[", "UTF-8"},
      {w + "dim = [1]", "line 3: unknown key \"dim\"; the keys here are name, dims"},
      {w + "dims = [1.5]", "line 3: dims must be a list of whole numbers"},
      {w + "dims = [1]\nvalue = '1'", "line 4: value must be a number"},
      {w + "dims = [1]\nvalue = nan\n" + sgd, "NaN"},
      {w + "dims = [1000, 1000]", "--max-memory"},
      {w + "dims = [1]\n" + w + "dims = [1]", "line 4: \"w\" is declared twice"},
      {w + "dims = [1]\noptimizer = 'fast'", "line 4: optimizer \"fast\""},
      {w, "\"w\": the variable needs dims or a file"},
      {"[[variables]]\ndims = [1]", "needs a name"},
      {w + "file = 'gone.npy'", "gone.npy"},
      {w + "file = 'ids.npy'\n" + sgd, "int64"},
      {from_file + "tensor = 'v'", "no tensor \"v\""},
      {from_file + "rows = [2, 5]", "rows is [2, 5]"},
      {from_file + "dims = [2, 4]", "the file gives [4, 2]"},
      {from_file + "value = 1", "not both"},
      {"[optimizers.a]\ntype = 'lamb'", "\"adamw\""},
      {"[optimizers.a]\ntype = 'adam'\nmomentum = 0.9", "line 3: unknown key \"momentum\""},
      {"[optimizers.a]\ntype = 'adam'\nbeta1 = 1", "beta1 is 1"},
      {emb, "needs an optimizer"},
      {emb + sgd + "max_bytes = -1", "line 5: max_bytes must be"},
      {emb + sgd + "admit_after = 4294967297", "line 5: admit_after must be"},
      {emb + sgd + "when_full = 'drop'", "\"drop\""},
      {emb + sgd + "when_full = 'evict'",
       "\"emb\": a table that evicts when full needs max_bytes"}};
  for (const auto& [text, words] : cases) {
    const std::string message(Parse(text).status().message());
    EXPECT_THAT(message, ::testing::HasSubstr(words)) << text;
    EXPECT_THAT(message, ::testing::HasSubstr("ps.toml")) << text;
  }
  EXPECT_ERROR(Server::Start({.config_file = folder_ / "none.toml"}), kNotFound, "none.toml");
}

TEST_F(Config, AClientTrainsWithoutDeclaring) {
  const Server server = Must(Server::Start({.trainers = 1, .config_file = Write(R"(
      optimizers.plain = {type = "sgd", lr = 2}
      variables = [{name = "w", file = "init.safetensors", optimizer = "plain"},
                   {name = "ids", file = "ids.npy"}]
      tables = [{name = "emb", width = 1, init_scale = 0, optimizer = "plain"}])")}));
  Client client = Must(Client::Connect({.servers = {server.address()}, .rank = 0}));
  const Scope scope;
  ASSERT_OK(client
                .PushPull({{"w", Filled({4, 2}, 1)}, {"emb", Rows({7}, Filled({1, 1}, 3))}},
                          {{"w"}, {{"emb", LoDTensor::FromVector<int64_t>({7, 8}), "rows"}}}, scope)
                .Wait());
  ASSERT_OK(client.Get({"ids"}, scope).Wait());
  EXPECT_TRUE(Same(Must(scope.Find("w")), Ramp({4, 2}, -2)));
  EXPECT_TRUE(Same(Must(scope.Find("rows")), Floats({-6, 0}, {2, 1})));
  EXPECT_TRUE(Same(Must(scope.Find("ids")), Pattern(DType::kInt64, {3})));
}

}  // namespace
}  // namespace sluice::test
