#include "core/memory/block_pool.h"
#include "core/path.h"
#include "sluice/scope.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(Tensor, RefusesDimsThatOverflowOrAreNegative) {
  EXPECT_ERROR(LoDTensor::Allocate(DType::kFloat32, {1LL << 40, 1LL << 40}), kInvalidArgument,
               "overflow");
  EXPECT_ERROR(LoDTensor::Allocate(DType::kInt8, {3, -1}), kInvalidArgument, "[3, -1]");
}

TEST(Tensor, ScalarHasOneElement) {
  EXPECT_EQ(Must(LoDTensor::Zeros(DType::kBFloat16, {})).numel(), 1);
}

TEST(Tensor, LoDMustPointIntoTheLevelBelow) {
  LoDTensor tensor = Ramp({5, 2});
  EXPECT_OK(tensor.SetLoD({{0, 1, 3}, {0, 2, 2, 5}}));
  EXPECT_ERROR(tensor.SetLoD({{0, 4}, {0, 2, 2, 5}}), kInvalidArgument, "level 0", "3 sequences");
  EXPECT_ERROR(tensor.SetLoD({{0, 6}}), kInvalidArgument, "5 rows");
  EXPECT_ERROR(tensor.SetLoD({{0, 3, 2}}), kInvalidArgument, "decrease");
  EXPECT_EQ(tensor.lod().size(), 2);
}

TEST(SelectedRows, RowsMustMatchValueAndHeight) {
  EXPECT_ERROR(SelectedRows::Create({1, 2}, 10, Ramp({3, 2})), kInvalidArgument, "2 rows");
  EXPECT_ERROR(SelectedRows::Create({10}, 10, Ramp({1, 2})), kOutOfRange, "row 10", "height 10");
  EXPECT_OK(SelectedRows::Create({-7}, 0, Ramp({1, 2})));
}

TEST(Scope, LookupFallsBackToTheParent) {
  const Scope root;
  const Scope inner = root.Child("a").Child("b");
  root.Set("w", Ramp({2}));
  EXPECT_TRUE(Same(Must(inner.Find("w")), Ramp({2})));
  EXPECT_ERROR(inner.FindLocal("w"), kNotFound, "a/b/w");
  root.Set("a/w", Ramp({3}));
  EXPECT_TRUE(Same(Must(inner.Find("w")), Ramp({3})));
  EXPECT_TRUE(Same(Must(root.Find("w")), Ramp({2})));
  EXPECT_ERROR(root.Get<NcclId>("w"), kInvalidArgument, "lod_tensor");
}

TEST(Scope, DroppingAChildFreesWhatItHolds) {
  const Scope root;
  const LoDTensor tensor = Ramp({4});
  root.Child("a").Child("b").Set("w", tensor);
  root.Set("ab/w", NcclId());
  EXPECT_FALSE(tensor.buffer().unique());
  root.DropChild("a");
  EXPECT_TRUE(tensor.buffer().unique());
  EXPECT_EQ(root.Names(), std::vector<std::string>{"ab/w"});
}

TEST(Path, BadNamesAreRefusedWithTheReason) {
  EXPECT_OK(CheckPath("job/größe@GRAD.block0"));
  EXPECT_ERROR(CheckPath("a//b"), kInvalidArgument, "empty part");
  EXPECT_ERROR(CheckPath("a\nb"), kInvalidArgument, "a\\nb", "control");
  EXPECT_ERROR(CheckPath("\xc0\xaf"), kInvalidArgument, "UTF-8");
  EXPECT_ERROR(CheckPath(std::string(kMaxPathBytes + 1, 'x')), kInvalidArgument, "limit");
}

TEST(BlockPool, LendsAReturnedBlockAgain) {
  const size_t lent = BlockPool::Host().usage().lent_bytes;
  const std::byte* first = Must(Buffer::Allocate(3 * kMiB)).data();
  EXPECT_EQ(BlockPool::Host().usage().lent_bytes, lent);
  EXPECT_EQ(Must(Buffer::Allocate(3 * kMiB - 1)).data(), first);
}

TEST(GpuTensor, CopiesThroughEveryPlace) {
  SKIP_WITHOUT_GPU();
  const LoDTensor tensor = Pattern(DType::kInt16, {1000, 3});
  const LoDTensor device = Must(Must(tensor.CopyTo(Place::Pinned())).CopyTo(Place::Cuda()));
  EXPECT_TRUE(Same(device, tensor));
  EXPECT_EQ(BlockPool::Pinned().usage().lent_bytes, 0);
}

}  // namespace
}  // namespace sluice::test
