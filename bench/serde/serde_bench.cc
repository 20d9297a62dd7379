// The codec against stock protobuf, by payload size.
#include <benchmark/benchmark.h>

#include "proto/send_recv.pb.h"
#include "sluice/serde.h"

namespace sluice {
namespace {

LoDTensor Payload(const benchmark::State& state) {
  return LoDTensor::Zeros(DType::kFloat32, {state.range(0) / 4}).value();
}

std::string StockBytes(const LoDTensor& tensor) {
  sendrecv::VariableMessage message;
  message.set_varname("w");
  message.set_data_type(sendrecv::VariableMessage::FP32);
  message.add_dims(tensor.numel());
  message.set_serialized(tensor.buffer().data(), tensor.buffer().size());
  return message.SerializeAsString();
}

void SluiceEncode(benchmark::State& state) {
  const Variable value = Payload(state);
  while (state.KeepRunning()) benchmark::DoNotOptimize(Encode({"w"}, value).value());
}

void StockEncode(benchmark::State& state) {
  const LoDTensor tensor = Payload(state);
  while (state.KeepRunning()) benchmark::DoNotOptimize(StockBytes(tensor));
}

void SluiceDecode(benchmark::State& state) {
  const grpc::ByteBuffer message = Encode({"w"}, Payload(state)).value();
  while (state.KeepRunning()) benchmark::DoNotOptimize(Decode(message).value());
}

// The message's own string counts as the tensor, so this too copies once.
void StockDecode(benchmark::State& state) {
  const std::string bytes = StockBytes(Payload(state));
  while (state.KeepRunning()) {
    sendrecv::VariableMessage message;
    benchmark::DoNotOptimize(message.ParseFromString(bytes));
  }
}

void Sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(kKiB)->Arg(kMiB)->Arg(64 * kMiB)->Unit(benchmark::kMicrosecond);
}

BENCHMARK(SluiceEncode)->Apply(Sizes);
BENCHMARK(StockEncode)->Apply(Sizes);
BENCHMARK(SluiceDecode)->Apply(Sizes);
BENCHMARK(StockDecode)->Apply(Sizes);

}  // namespace
}  // namespace sluice
