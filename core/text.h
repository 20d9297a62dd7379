#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "sluice/tensor.h"

namespace sluice {

// `name` in double quotes, safe for one line of a log: escaped, and shortened if very long.
std::string Quote(std::string_view name);
// "[3, 4]"
std::string FormatDims(const Dims& dims);
// "float32 [3, 4]"
std::string FormatShape(DType dtype, const Dims& dims);
// "1.5 GiB"
std::string FormatBytes(uint64_t bytes);
// "60 s", "0.25 s"
std::string FormatSeconds(absl::Duration duration);

bool IsUtf8(std::string_view text);

}  // namespace sluice
