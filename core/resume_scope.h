#pragma once

namespace sluice {

// This prefix marks stored variables that a program needs only to resume, such as the state of an
// optimizer that it runs itself. `sluice export` leaves them out.
inline constexpr const char* kResumeScope = "@resume/";

}  // namespace sluice
