#pragma once

#include <string_view>

// Variable names that have a special meaning to Fluid's clients and servers.
namespace sluice::fluid {

inline constexpr char kServicePath[] = "/sendrecv.SendRecvService/";

inline constexpr char kBatchBarrier[] = "BATCH_BARRIER@RECV";
inline constexpr char kFetchBarrier[] = "FETCH_BARRIER@RECV";
inline constexpr char kComplete[] = "COMPLETE@RECV";
inline constexpr char kStepCounter[] = "@LR_DECAY_COUNTER@";
inline constexpr std::string_view kWithoutBarrier = "@WITHOUT_BARRIER@RECV";

}  // namespace sluice::fluid
