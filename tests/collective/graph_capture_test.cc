#if SLUICE_WITH_NCCL

#include <cuda_runtime_api.h>

#include <thread>

#include "core/gpu/gpu.h"
#include "tests/collective/ranks.h"

namespace sluice::test {
namespace {

TEST(GpuGraphCapture, SurvivesACallInFlightAndARefusedOne) {
  SKIP_WITHOUT_GPU();
  Communicator ring = Must(Communicator::Create({.places = {Place::Cuda()}}));
  const LoDTensor tensor = Must(Ramp({3}).CopyTo(Place::Cuda()));
  const std::shared_ptr<CUstream_st> busy = Must(gpu::NewStream(0));
  const std::shared_ptr<CUstream_st> captured = Must(gpu::NewStream(0));
  ASSERT_OK(ring.AllReduce(tensor));
  ASSERT_OK(ring.Synchronize());
  StallStream(busy.get(), 500);
  ASSERT_OK(ring.AllReduce(tensor, ReduceOp::kSum, {.streams = {busy.get()}}));

  ASSERT_EQ(cudaStreamBeginCapture(captured.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(cudaMemsetAsync(tensor.buffer().data(), 0, 4, captured.get()), cudaSuccess);
  // Nothing tells when the ring's thread polls the call in flight, which it does every 10 ms.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_ERROR(ring.AllReduce(tensor, ReduceOp::kSum, {.streams = {captured.get()}}),
               kFailedPrecondition, "CUDA graph");
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(captured.get(), &graph), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  EXPECT_OK(ring.Synchronize());
}

}  // namespace
}  // namespace sluice::test

#endif  // SLUICE_WITH_NCCL
