#include <algorithm>
#include <atomic>
#include <ctime>
#include <map>
#include <random>
#include <thread>

#include "core/hash.h"
#include "tests/executor/helpers.h"

namespace sluice::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// An op whose outputs are a hash of its inputs, so that any wrong order shows.
struct RandomOp {
  enum Style { kAllocates, kInPlace, kDefers, kJoint };

  int64_t Hash(const std::vector<int64_t>& values) const {
    uint64_t hash = salt;
    for (const int64_t value : values) hash = Mix(hash + value);
    return static_cast<int64_t>(hash);
  }

  absl::Status Apply(OpContext& context) const {
    const auto cell = [&](size_t input) -> int64_t& {
      return std::get<LoDTensor>(context.input(input)).span<int64_t>()[0];
    };
    std::vector<int64_t> values(inputs.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = cell(i);
    if (salt % 4 == 0) std::this_thread::yield();
    for (int i = 0; i < outputs.size(); ++i) {
      const size_t input = std::find(inputs.begin(), inputs.end(), outputs[i]) - inputs.begin();
      int64_t& out = style == kInPlace && input < inputs.size()
                         ? cell(input)
                         : Must(context.Allocate(i, DType::kInt64, {1})).span<int64_t>()[0];
      out = Hash(values) ^ i;
    }
    return absl::OkStatus();
  }

  absl::Status operator()(OpContext& context) const {
    if (style == kDefers) {
      context.Defer([this, &context] { return Apply(context); })(absl::OkStatus());
      return absl::OkStatus();
    }
    if (style != kJoint) return Apply(context);
    for (int place = 0; place < context.place_count(); ++place)
      RETURN_IF_ERROR(Apply(context.On(place)));
    return absl::OkStatus();
  }

  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  uint64_t salt;
  Style style;
};

std::vector<RandomOp> RandomOps(std::mt19937_64& random, std::vector<std::string> names) {
  const auto pick = [&](size_t count) {
    std::shuffle(names.begin(), names.end(), random);
    return std::vector(names.begin(), names.begin() + std::min(count, names.size()));
  };
  std::vector<RandomOp> ops(1 + random() % 30);
  for (RandomOp& op : ops) {
    op = {pick(random() % 4), pick(1 + random() % 2), random(),
          static_cast<RandomOp::Style>(random() % 4)};
  }
  return ops;
}

using Cells = std::map<std::string, int64_t>;

void RunSerially(const std::vector<RandomOp>& ops, Cells& cells) {
  for (const RandomOp& op : ops) {
    std::vector<int64_t> values(op.inputs.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = cells[op.inputs[i]];
    for (int i = 0; i < op.outputs.size(); ++i) cells[op.outputs[i]] = op.Hash(values) ^ i;
  }
}

TEST(Scheduler, AThousandRandomProgramsEqualSerialExecution) {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<std::string> names(2 + random() % 10);
    for (size_t i = 0; i < names.size(); ++i) names[i] = Cat("v", i);
    const std::vector<RandomOp> ops = RandomOps(random, names);
    Program program;
    for (const RandomOp& op : ops) {
      program.push_back({"random", op.inputs, op.outputs, op, 0, op.style == RandomOp::kJoint});
    }
    std::vector<Cells> expected(1 + seed % 3);
    ParallelExecutor executor = OnHost(program, expected.size(), 1 + seed % 4);
    for (int place = 0; place < expected.size(); ++place) {
      for (const std::string& name : names) {
        expected[place][name] = static_cast<int64_t>(random());
        executor.scope(place).Set(name, LoDTensor::FromVector<int64_t>({expected[place][name]}));
      }
    }
    // The second run starts from what the first left.
    for (int run = 0; run < 2; ++run) {
      const auto fetched = Must(executor.Run({}, names));
      for (int place = 0; place < expected.size(); ++place) {
        RunSerially(ops, expected[place]);
        Cells actual;
        for (size_t i = 0; i < names.size(); ++i) {
          actual[names[i]] = std::get<LoDTensor>(fetched[i][place]).span<int64_t>()[0];
        }
        ASSERT_EQ(actual, expected[place]) << "seed " << seed << ", run " << run;
      }
    }
  }
}

// Opens one gate, then waits at the other.
Op Handshake(const std::string& name, Gate& opens, Gate& awaits) {
  return Action(name, [&](OpContext&) {
    opens.Open();
    return awaits.Wait();
  });
}

TEST(Scheduler, IndependentOpsRunAtOnce) {
  Gate a;
  Gate b;
  EXPECT_OK(OnHost({Handshake("a", a, b), Handshake("b", b, a)}).Run());
}

TEST(Scheduler, WaitsForASlowLastOpAndReturnsItsError) {
  Gate never;
  const auto slow = [&](OpContext&) { return never.Wait(absl::Milliseconds(50)); };
  ParallelExecutor executor = OnHost({Assign("x", 1), {"last", {"x"}, {}, slow}}, 2);
  EXPECT_ERROR(executor.Run({}, {"x"}), kDeadlineExceeded, "op \"last\" on place ", "stayed shut");
}

TEST(Scheduler, OtherBranchesDrainAfterAFailureAndTheNextRunWorks) {
  Gate started;
  Gate never;
  bool fail = true;
  bool drained = false;
  int later_ops = 0;
  const auto failing = [&](OpContext&) {
    RETURN_IF_ERROR(started.Wait());
    return fail ? Aborted("broken") : absl::OkStatus();
  };
  const auto slow = [&](OpContext&) {
    started.Open();
    never.Wait(absl::Milliseconds(50)).IgnoreError();
    drained = true;
    return absl::OkStatus();
  };
  const auto later = [&](OpContext&) { return ++later_ops; };
  ParallelExecutor executor =
      OnHost({Action("a", failing), Action("b", slow), Compute("later", {"@a"}, {"y"}, later)});
  EXPECT_ERROR(executor.Run(), kAborted, "op \"a\"", "broken");
  EXPECT_TRUE(drained);
  EXPECT_EQ(later_ops, 0);
  fail = false;
  EXPECT_THAT(RunAndFetch(executor, "y"), ElementsAre(1));
}

TEST(Scheduler, UsesNoCpuWhileAnOpSleeps) {
  std::clock_t used = 0;
  const auto sleeper = [&](OpContext&) {
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    used = std::clock() - before;
    return absl::OkStatus();
  };
  EXPECT_OK(OnHost({Assign("x", 1), Action("sleep", sleeper), Assign("y", 2)}, 1, 8).Run());
  EXPECT_LT(used, CLOCKS_PER_SEC / 20);
}

TEST(Scheduler, ADeferredOpHoldsNoThread) {
  std::function<void(const absl::Status&)> done;
  std::thread answerer;
  const auto waits = [&](OpContext& context) {
    done = context.Defer([&context] {
      context.Set(0, Filled({1}, 7));
      return absl::OkStatus();
    });
    return absl::OkStatus();
  };
  const auto answers = [&](OpContext&) {
    answerer = std::thread(done, absl::OkStatus());
    return absl::OkStatus();
  };
  ParallelExecutor executor =
      OnHost({{"waits", {}, {"x"}, waits}, Action("answers", answers)}, 1, 1);
  EXPECT_THAT(RunAndFetch(executor, "x"), ElementsAre(7));
  answerer.join();
}

TEST(Scheduler, ADeferredOpFailsWithItsAnswerOrWithoutOne) {
  const auto refused = [](OpContext& context) {
    context.Defer([] { return Internal("not reached"); })(Unavailable("no server"));
    return absl::OkStatus();
  };
  const auto forgotten = [](OpContext& context) {
    context.Defer(nullptr);
    return absl::OkStatus();
  };
  EXPECT_ERROR(OnHost({Action("send", refused)}).Run(), kUnavailable, "\"send\"", "no server");
  EXPECT_ERROR(OnHost({Action("send", forgotten)}).Run(), kInternal, "never answered");
}

TEST(Scheduler, MistakesInOpsBecomeErrors) {
  const auto throws = [](OpContext&) -> absl::Status { throw std::runtime_error("thrown"); };
  const auto idle = [](OpContext&) { return absl::OkStatus(); };
  const auto overreads = [](OpContext& context) { return First(context.input(3)); };
  EXPECT_ERROR(OnHost({Action("a", throws)}).Run(), kInternal, "\"a\"", "thrown");
  EXPECT_ERROR(OnHost({{"a", {}, {"x"}, idle}}).Run(), kInternal, "did not set \"x\"");
  EXPECT_ERROR(OnHost({Compute("a", {}, {"x"}, overreads)}).Run(), kInternal, "no input 3");

  const auto create = [](Op op) {
    return ParallelExecutor::Create({.places = {Place::Host()}, .program = {std::move(op)}});
  };
  EXPECT_ERROR(create({"a"}), kInvalidArgument, "\"a\"", "no function");
  EXPECT_ERROR(create({"a", {}, {"x", "x"}, idle}), kInvalidArgument, "\"x\" is listed twice");
  EXPECT_ERROR(create({"a", {}, {}, idle, 16}), kInvalidArgument, "stream 16");
}

TEST(Scheduler, ReusesMemoryButNotThatOfAFetch) {
  std::vector<const std::byte*> addresses;
  const auto note = [&](OpContext& context) {
    addresses.push_back(std::get<LoDTensor>(context.input(0)).buffer().data());
    return static_cast<float>(addresses.size());
  };
  ParallelExecutor executor = OnHost({Assign("x", 1), Compute("note", {"x"}, {"y"}, note)});
  const Variable first = Must(executor.Run({}, {"y"}))[0][0];
  EXPECT_THAT(RunAndFetch(executor, "y"), ElementsAre(2));
  EXPECT_EQ(First(first), 1);
  EXPECT_EQ(addresses[0], addresses[1]);
}

TEST(Scheduler, DrawsVersionsAndHazards) {
  const auto copy = [](OpContext& context) { return First(context.input(0)); };
  const std::string dot =
      OnHost({Compute("re\"ad", {"x"}, {"y"}, copy), Assign("x", 1)}).ToGraphviz();
  EXPECT_THAT(dot, HasSubstr("[label=\"x v0\"]"));
  EXPECT_THAT(dot, HasSubstr("[label=\"x v1\"]"));
  EXPECT_THAT(dot, HasSubstr("label=\"re\\\"ad\""));
  EXPECT_THAT(dot, HasSubstr("op0 -> op1 [style=dashed]"));
}

TEST(Scheduler, TracesOnlyWhileAsked) {
  ParallelExecutor executor = OnHost({Assign("x", 1)});
  executor.StartTrace();
  ASSERT_OK(executor.Run());
  EXPECT_THAT(executor.StopTrace(), HasSubstr("\"name\":\"set x\""));
  ASSERT_OK(executor.Run());
  EXPECT_THAT(executor.StopTrace(), Not(HasSubstr("set x")));
}

}  // namespace
}  // namespace sluice::test
