#pragma once

#include <string>
#include <vector>

#include "serde/slices.h"
#include "sluice/serde.h"
#include "tests/support/testing.h"

namespace sluice::test {

inline std::string Flatten(const grpc::ByteBuffer& message) {
  SliceReader reader(message);
  std::string bytes(reader.remaining(), '\0');
  reader.Read(bytes.data(), bytes.size());
  return bytes;
}

// `bytes` in slices that end at each of the ascending `cuts`.
inline grpc::ByteBuffer MessageOf(const std::string& bytes, std::vector<size_t> cuts = {}) {
  cuts.push_back(bytes.size());
  std::vector<grpc::Slice> slices;
  size_t begin = 0;
  for (const size_t end : cuts) {
    // gRPC joins small slices that it holds inline, but not borrowed ones.
    std::vector<uint8_t> piece(bytes.begin() + begin, bytes.begin() + end);
    slices.push_back(SliceOf(LoDTensor::FromVector(std::move(piece)).buffer()));
    begin = end;
  }
  return {slices.data(), slices.size()};
}

inline std::vector<grpc::Slice> SlicesOf(const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  EXPECT_TRUE(message.Dump(&slices).ok());
  return slices;
}

inline LoDTensor WithLoD(LoDTensor tensor, LoD lod) {
  EXPECT_OK(tensor.SetLoD(std::move(lod)));
  return tensor;
}

inline SelectedRows Sparse(std::vector<int64_t> rows, int64_t height, LoDTensor value) {
  return Must(SelectedRows::Create(std::move(rows), height, std::move(value)));
}

inline Variable ValueOf(const grpc::ByteBuffer& message, Place place = Place::Host()) {
  return Must(Decode(message, place)).value.value();
}

}  // namespace sluice::test
