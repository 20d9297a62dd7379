#pragma once

#include <string>

#include "core/trace.h"
#include "proto/sluice.pb.h"

namespace sluice {

// "train", "put": the name of the request's op in the schema.
std::string OpName(int op);

// How long a recorder stays on, for a lease as it came over the wire.
absl::Duration TraceLease(uint64_t lease_ms);

// Empties the recorder, and adds this process's origin and the time.
v1::Spans TakeSpans(TraceRecorder& recorder);

TraceSpan DecodeSpan(v1::Spans::Span span);

}  // namespace sluice
