#include "client/call/call_table.h"

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(CallTable, DoesNotRepeatAReadBehindAWriteThatWasOrderedAfterIt) {
  CallTable table;
  const auto add = [&](bool ordered, bool writes) {
    auto call = std::make_shared<CallTable::Call>();
    call->head.mutable_request()->set_ordered(ordered);
    call->traits.writes = writes;
    table.Add(call, absl::OkStatus());
    return call;
  };
  const CallTable::CallPtr before = add(/*ordered=*/true, /*writes=*/false);
  const CallTable::CallPtr unordered = add(/*ordered=*/false, /*writes=*/false);
  add(/*ordered=*/false, /*writes=*/true);
  EXPECT_TRUE(table.Repeat(before));
  add(/*ordered=*/true, /*writes=*/true);
  EXPECT_FALSE(table.Repeat(before));
  EXPECT_TRUE(table.Repeat(unordered));
  EXPECT_TRUE(table.Repeat(add(/*ordered=*/true, /*writes=*/false)));
}

}  // namespace
}  // namespace sluice::test
