#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// Whether UTF-8 `text` holds one of Unicode's control characters, which a terminal may act on.
inline bool HasControlCharacter(std::string_view text) {
  uint8_t previous = 0;
  for (const uint8_t byte : text) {
    if (byte < ' ' || byte == 0x7F || (previous == 0xC2 && byte < 0xA0)) return true;
    previous = byte;
  }
  return false;
}

}  // namespace sluice
