#include <cmath>
#include <cstring>
#include <map>

#include "core/gpu/gpu.h"
#include "core/tensor/shape.h"
#include "tests/collective/ranks.h"

namespace sluice::test {
namespace {

using Tensors = std::vector<LoDTensor>;

// The bits of a multiple of 0.25 from 1 to 255, which every floating dtype holds exactly if small.
uint16_t HalfBits(DType dtype, float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return dtype == DType::kBFloat16 ? bits >> 16 : (bits - (112U << 23)) >> 13;
}

// A host tensor whose element i is value(i).
LoDTensor Tabulate(DType dtype, const Dims& dims, const std::function<double(int64_t)>& value) {
  LoDTensor tensor = Must(LoDTensor::Allocate(dtype, dims));
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    const double x = value(i);
    const auto whole = static_cast<int64_t>(dtype == DType::kBool ? x != 0 : x);
    if (dtype == DType::kFloat32) {
      tensor.span<float>()[i] = static_cast<float>(x);
    } else if (dtype == DType::kFloat64) {
      tensor.span<double>()[i] = x;
    } else if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) {
      tensor.span<uint16_t>()[i] = HalfBits(dtype, static_cast<float>(x));
    } else {
      std::memcpy(tensor.buffer().data() + i * SizeOf(dtype), &whole, SizeOf(dtype));
    }
  }
  return tensor;
}

// Differs by replica and index. Signed integers get negative values too.
double Sample(DType dtype, int replica, int64_t i) {
  if (dtype == DType::kBool) return i % 5 > replica;
  const bool is_signed = dtype == DType::kInt8 || dtype == DType::kInt32 || dtype == DType::kInt64;
  return static_cast<double>(1 + (i * 3 + replica * 5) % 7 - (is_signed ? 5 : 0));
}

double Reduced(DType dtype, ReduceOp op, int replicas, int64_t i) {
  double result = Sample(dtype, 0, i);
  for (int replica = 1; replica < replicas; ++replica) {
    const double next = Sample(dtype, replica, i);
    result = op == ReduceOp::kMin   ? std::min(result, next)
             : op == ReduceOp::kMax ? std::max(result, next)
                                    : result + next;
  }
  return op == ReduceOp::kMean ? result / replicas : result;
}

// One rank of a test, with a tensor for each of its places.
struct Member {
  explicit Member(const CommunicatorOptions& options)
      : places(options.places), ring(Must(Communicator::Create(options))) {}

  int replica(size_t place) const { return static_cast<int>(ring.rank() * places.size() + place); }

  Tensors Make(const std::function<LoDTensor(int replica)>& make) const {
    Tensors tensors;
    for (size_t i = 0; i < places.size(); ++i) {
      tensors.push_back(Must(make(replica(i)).CopyTo(places[i])));
    }
    return tensors;
  }

  void Expect(const Tensors& actual, const std::function<LoDTensor(int replica)>& expected) {
    ASSERT_OK(ring.Synchronize());
    for (size_t i = 0; i < places.size(); ++i) EXPECT_TRUE(Same(actual[i], expected(replica(i))));
  }

  std::vector<Place> places;
  Communicator ring;
};

void CheckAllReduce(Member& member, DType dtype, ReduceOp op, const Dims& dims) {
  SCOPED_TRACE(Cat(NameOf(dtype), ", op ", static_cast<int>(op)));
  const int replicas = member.ring.replicas();
  const auto input = [&](int replica) {
    return Tabulate(dtype, dims, [&](int64_t i) { return Sample(dtype, replica, i); });
  };
  const auto result = [&](int) {
    return Tabulate(dtype, dims, [&](int64_t i) { return Reduced(dtype, op, replicas, i); });
  };
  const Tensors inputs = member.Make(input);
  Tensors outputs(inputs.size());
  const absl::Status status = member.ring.AllReduce(inputs, outputs, op);
  if (dtype == DType::kBool && op == ReduceOp::kMean) {
    EXPECT_ERROR(status, kInvalidArgument, "bool has no mean");
  } else if (dtype == DType::kInt16 && member.ring.backend() == Communicator::Backend::kNccl) {
    EXPECT_ERROR(status, kUnimplemented, "int16", "unsupported");
  } else {
    ASSERT_OK(status);
    member.Expect(outputs, result);
    member.Expect(inputs, input);
    ASSERT_OK(member.ring.AllReduce(inputs, op));
    member.Expect(inputs, result);
  }
}

void CheckBroadcast(Member& member) {
  const auto input = [](int replica) { return Pattern(DType::kInt16, {1000, 3}, replica); };
  for (const int root : {0, member.ring.replicas() - 1}) {
    const Tensors tensors = member.Make(input);
    Tensors outputs(tensors.size());
    ASSERT_OK(member.ring.Broadcast(tensors, outputs, root));
    member.Expect(outputs, [&](int) { return input(root); });
    member.Expect(tensors, input);
    ASSERT_OK(member.ring.Broadcast(tensors, root));
    member.Expect(tensors, [&](int) { return input(root); });
  }
}

void CheckAllGather(Member& member, bool in_place) {
  const int64_t replicas = member.ring.replicas();
  Tensors inputs = member.Make([](int replica) { return Ramp({2, 3}, replica * 6); });
  Tensors outputs(inputs.size());
  if (in_place) {
    outputs = member.Make([&](int replica) {
      return Tabulate(DType::kFloat32, {2 * replicas, 3},
                      [&](int64_t i) { return i / 6 == replica ? i : -1; });
    });
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = SliceRows(outputs[i], 2 * member.replica(i), 2 * member.replica(i) + 2);
    }
  }
  ASSERT_OK(member.ring.AllGather(inputs, outputs));
  member.Expect(outputs, [&](int) { return Ramp({2 * replicas, 3}); });
}

void CheckReduceScatter(Member& member, ReduceOp op, bool in_place) {
  constexpr DType kType = DType::kInt32;
  const int replicas = member.ring.replicas();
  const Tensors inputs = member.Make([&](int replica) {
    return Tabulate(kType, {2 * replicas, 5}, [&](int64_t i) { return Sample(kType, replica, i); });
  });
  Tensors outputs(inputs.size());
  for (size_t i = 0; in_place && i < inputs.size(); ++i) {
    outputs[i] = SliceRows(inputs[i], 2 * member.replica(i), 2 * member.replica(i) + 2);
  }
  ASSERT_OK(member.ring.ReduceScatter(inputs, outputs, op));
  member.Expect(outputs, [&](int replica) {
    return Tabulate(kType, {2, 5},
                    [&](int64_t i) { return Reduced(kType, op, replicas, replica * 10 + i); });
  });
}

// Replica r gives counts[r % counts.size()] rows, some of which other replicas give too.
void CheckSparse(Member& member, const std::vector<int>& counts, bool merge, DType dtype) {
  SCOPED_TRACE(Cat(::testing::PrintToString(counts), ", merge ", merge, ", ", NameOf(dtype)));
  using Row = std::pair<int64_t, std::array<double, 2>>;
  const auto rows_of = [&](int replica) {
    std::vector<Row> rows(counts[replica % counts.size()]);
    for (int i = 0; i < rows.size(); ++i) rows[i] = {9 - (replica + i) % 3, {1. + replica, 1. + i}};
    return rows;
  };
  const auto build = [&](const std::vector<Row>& rows, Place place) {
    std::vector<int64_t> ids(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) ids[i] = rows[i].first;
    const LoDTensor value = Tabulate(dtype, {static_cast<int64_t>(rows.size()), 2},
                                     [&](int64_t i) { return rows[i / 2].second[i % 2]; });
    return Must(SelectedRows::Create(ids, 10, Must(value.CopyTo(place))));
  };
  std::vector<Row> all;
  std::map<int64_t, std::array<double, 2>> sums;
  for (int replica = 0; replica < member.ring.replicas(); ++replica) {
    for (const Row& row : rows_of(replica)) {
      all.push_back(row);
      for (const int column : {0, 1}) sums[row.first][column] += row.second[column];
    }
  }
  if (merge) all.assign(sums.begin(), sums.end());

  std::vector<SelectedRows> rows(member.places.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = build(rows_of(member.replica(i)), member.places[i]);
  }
  ASSERT_OK(member.ring.AllReduceSparse(rows, rows, {.merge = merge}));
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_TRUE(Same(rows[i], build(all, Place::Host())));
    EXPECT_EQ(rows[i].value().place(), member.places[i]);
  }
}

constexpr std::array kAllDTypes = {
    DType::kBool,  DType::kInt8,    DType::kUInt8,    DType::kInt16,   DType::kInt32,
    DType::kInt64, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

class Results : public RingTest {};

TEST_P(Results, DenseCollectivesAreRight) {
  RunRanks([](const CommunicatorOptions& options) {
    Member member(options);
    const int replicas = member.ring.replicas();
    for (const DType dtype : kAllDTypes) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMean, ReduceOp::kMin, ReduceOp::kMax}) {
        // The test cannot spell thirds in 16 bits.
        const bool half = dtype == DType::kFloat16 || dtype == DType::kBFloat16;
        if (op == ReduceOp::kMean && half && replicas % 3 == 0) continue;
        CheckAllReduce(member, dtype, op, {7, 5});
      }
    }
    for (const Dims& dims : {Dims{}, Dims{0, 4}, Dims{700001}}) {
      CheckAllReduce(member, DType::kFloat32, ReduceOp::kSum, dims);
    }
    CheckBroadcast(member);
    for (const bool in_place : {false, true}) {
      CheckAllGather(member, in_place);
      CheckReduceScatter(member, in_place ? ReduceOp::kMean : ReduceOp::kMax, in_place);
    }
    EXPECT_OK(member.ring.Barrier());
  });
}

TEST_P(Results, SparseRowsArriveInOrderOrMerged) {
  RunRanks([](const CommunicatorOptions& options) {
    Member member(options);
    for (const std::vector<int>& counts : {std::vector{0, 3, 1}, {0}, {2}, {4, 0}}) {
      for (const bool merge : {false, true}) CheckSparse(member, counts, merge, DType::kFloat32);
    }
    for (const DType dtype : kAllDTypes) CheckSparse(member, {4, 1}, true, dtype);
  });
}

// On a GPU the input is written by slow work on the caller's stream.
TEST_P(Results, SumsOnePlusRankAfterASlowProducerAndKeepsLoD) {
  RunRanks([](CommunicatorOptions options) {
    const Scope scope;
    options.scope = scope;
    Member member(options);
    const auto with_lod = [](float value) {
      LoDTensor tensor = Filled({32}, value);
      EXPECT_OK(tensor.SetLoD({{0, 10, 32}}));
      return tensor;
    };
    const int replicas = member.ring.replicas();
    const Tensors sources = member.Make([&](int replica) { return with_lod(1 + replica); });
    const bool on_gpu = options.places[0].is_cuda();
    const std::shared_ptr<CUstream_st> stream = on_gpu ? Must(gpu::NewStream(0)) : nullptr;
    const std::vector<Stream> streams(sources.size(), stream.get());
    for (const bool own_stream : {true, true, false}) {
      const Tensors inputs = on_gpu ? member.Make([&](int) { return with_lod(0); }) : sources;
      Tensors outputs = member.Make([&](int) { return Filled({32}, 0); });
      for (size_t i = 0; on_gpu && i < inputs.size(); ++i) {
        StallStream(stream.get(), 200);
        ASSERT_OK(gpu::CopyAsync(0, inputs[i].buffer().data(), sources[i].buffer().data(), 128,
                                 stream.get()));
      }
      ASSERT_OK(member.ring.AllReduce(inputs, outputs, ReduceOp::kSum,
                                      {.streams = streams, .own_stream = own_stream}));
      if (own_stream) {
        ASSERT_OK(member.ring.Join(streams));
      }
      for (const LoDTensor& output : outputs) {
        EXPECT_TRUE(Same(Must(output.CopyTo(Place::Host(), stream.get())),
                         with_lod(0.5F * replicas * (replicas + 1))));
      }
    }
    const bool nccl = member.ring.backend() == Communicator::Backend::kNccl;
    EXPECT_EQ(member.ring.nccl_comm().ok(), nccl);
    if (!nccl) return;
    EXPECT_EQ(Must(scope.Get<NcclId>("job/ring_0/generation_0/nccl_id")),
              Must(member.ring.nccl_id()));
  });
}

class Means : public RingTest {};

// The terms of element i are m, m and m + 3, or 64 times that, so that every partial sum is exact.
TEST_P(Means, OfThreeInBFloat16AreExact) {
  RunRanks([](const CommunicatorOptions& options) {
    constexpr DType kType = DType::kBFloat16;
    constexpr int64_t kRows = 300;
    Member member(options);
    const auto value = [](int64_t i, int extra) {
      return static_cast<double>((1 + i % 83 + extra) * (i % 2 == 0 ? 1 : 64));
    };
    const Tensors inputs = member.Make([&](int replica) {
      return Tabulate(kType, {3 * kRows},
                      [&](int64_t i) { return value(i, replica == 2 ? 3 : 0); });
    });
    Tensors means(1);
    ASSERT_OK(member.ring.AllReduce(inputs, means, ReduceOp::kMean));
    member.Expect(means, [&](int) {
      return Tabulate(kType, {3 * kRows}, [&](int64_t i) { return value(i, 1); });
    });
    Tensors shares(1);
    ASSERT_OK(member.ring.ReduceScatter(inputs, shares, ReduceOp::kMean));
    member.Expect(shares, [&](int replica) {
      return Tabulate(kType, {kRows}, [&](int64_t i) { return value(replica * kRows + i, 1); });
    });
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, Means, ::testing::Values(RingSetup{"ccc"}),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Gpu, Means, ::testing::Values(RingSetup{"ggg"}),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Cpu, Results,
                         ::testing::Values(RingSetup{"cc"},
                                           RingSetup{"cccc", RingSetup::kEndpoints},
                                           RingSetup{"ccc", RingSetup::kPserver, "aab"},
                                           RingSetup{"cc", RingSetup::kEndpoints, "ab", 2},
                                           RingSetup{"c", RingSetup::kEndpoints, "", 4}),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Gpu, Results,
                         ::testing::Values(RingSetup{"gg"},
                                           RingSetup{"gggg", RingSetup::kEndpoints},
                                           RingSetup{"gg", RingSetup::kEndpoints, "ab"},
                                           RingSetup{"cgg"}, RingSetup{"g"},
                                           RingSetup{"g", RingSetup::kEndpoints, "", 2}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace sluice::test
