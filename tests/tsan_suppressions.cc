// Copies of an absl::Status share their message, and drop their references inside the packaged
// Abseil, where ThreadSanitizer cannot see the atomic count. It would take the freeing of a message
// that another thread has read for a race. A race on a Status object itself is still reported.
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*Status::Unref\n"; }
