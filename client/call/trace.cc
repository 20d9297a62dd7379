#include "client/call/trace.h"

#include "transport/messages/spans.h"

namespace sluice {

v1::Frame ClientTrace::Answer(const v1::TracePrompt& prompt) {
  // Whatever is left belongs to an earlier trace.
  if (!recorder_.leased()) recorder_.Take();
  v1::Frame frame = Take();
  frame.mutable_spans()->set_prompted_ns(prompt.sent_ns());
  recorder_.Lease(process_, TraceLease(prompt.lease_ms()));
  return frame;
}

v1::Frame ClientTrace::Take() {
  v1::Frame frame;
  *frame.mutable_spans() = TakeSpans(recorder_);
  frame.mutable_spans()->set_process(process_);
  return frame;
}

}  // namespace sluice
