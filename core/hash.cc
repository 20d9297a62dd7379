#include "core/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <random>

namespace sluice {

uint64_t HashBytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t RandomId() {
  std::random_device entropy;
  return (uint64_t{entropy()} << 32 | entropy()) | 1;
}

}  // namespace sluice
