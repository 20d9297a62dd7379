#pragma once

namespace sluice {

// Starts the names of stored variables that only a resuming program needs, such as optimizer state
// of its own. `sluice export` leaves them out.
inline constexpr const char* kResumeScope = "@resume/";

}  // namespace sluice
