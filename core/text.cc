#include "core/text.h"

#include <array>
#include <cstdio>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "core/control_characters.h"
#include "core/status.h"

namespace sluice {
namespace {

std::string ThreeDigits(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), value >= 100 ? "%.0f" : "%.3g", value);
  return text.data();
}

}  // namespace

std::string Quote(std::string_view name) {
  constexpr size_t kMaxShown = 200;
  const std::string shown(name.substr(0, kMaxShown));
  const bool readable = IsUtf8(shown) && !HasControlCharacter(shown);
  return Cat('"', readable ? absl::Utf8SafeCEscape(shown) : absl::CEscape(shown),
             name.size() > kMaxShown ? "...\"" : "\"");
}

std::string FormatDims(const Dims& dims) { return Cat("[", absl::StrJoin(dims, ", "), "]"); }

std::string FormatShape(DType dtype, const Dims& dims) {
  return Cat(NameOf(dtype), " ", FormatDims(dims));
}

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return Cat(ThreeDigits(value), " ", kUnits[unit]);
}

std::string FormatSeconds(absl::Duration duration) {
  return Cat(ThreeDigits(absl::ToDoubleSeconds(duration)), " s");
}

bool IsUtf8(std::string_view text) {
  constexpr std::array<uint32_t, 4> kSmallest = {0, 0x80, 0x800, 0x10000};
  for (size_t i = 0; i < text.size();) {
    const auto lead = static_cast<uint8_t>(text[i++]);
    if (lead < 0x80) continue;
    if (lead < 0xC0 || lead >= 0xF8) return false;
    const size_t more = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
    if (text.size() - i < more) return false;
    uint32_t point = lead & (0x3F >> more);
    for (size_t k = 0; k < more; ++k) {
      const auto next = static_cast<uint8_t>(text[i++]);
      if ((next & 0xC0) != 0x80) return false;
      point = point << 6 | (next & 0x3F);
    }
    const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < kSmallest[more] || point > 0x10FFFF || surrogate) return false;
  }
  return true;
}

}  // namespace sluice
