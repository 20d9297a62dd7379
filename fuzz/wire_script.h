#pragma once

#include <string_view>

// The input of the wire fuzzer: a byte that sets the server up, then events with a separator after
// each. An event is a byte for what happens, a byte for who does it, and a message.
namespace sluice::fuzz {

enum EventKind : char {
  kFrame,      // A sluice.v1.Frame, on one of the client's lanes.
  kFluidCall,  // A VariableMessage, to one of Fluid's methods.
  kConfig,     // The text of a --config file.
  kScrape,     // The bytes of a request for the metrics page.
  kEventKinds,
};

inline constexpr std::string_view kEventEnd = "\xF7\xEE\xF7";
// So that a seed's larger values take a few chunks.
inline constexpr size_t kScriptChunkBytes = 64;
// Beside the config file, which may name it.
inline constexpr char kConfigTensorFile[] = "w.safetensors";

// The first byte: 0 for a plain store, and otherwise 1 + 4 * (trainers - 1) + mode.
inline constexpr int kServerSetUps = 9;
// An event's second byte is this many times the lane or the method, plus the client. Clients 0 and
// 1 have those ranks, 2 has none, and 3 may only read.
inline constexpr int kScriptClients = 4;

}  // namespace sluice::fuzz
