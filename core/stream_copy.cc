#include "core/stream_copy.h"

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace sluice {

void StreamCopy(void* to, const void* from, size_t size) {
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  if (size >= 16 * kLine) {
    size_t done = -reinterpret_cast<uintptr_t>(out) % kLine;
    std::memcpy(out, in, done);
    for (; done + kLine <= size; done += kLine) {
      __builtin_prefetch(in + done + 16 * kLine);
      for (size_t k = done; k < done + kLine; k += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(out + k),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + k)));
      }
    }
    _mm_sfence();
    out += done;
    in += done;
    size -= done;
  }
#endif
  std::memcpy(out, in, size);
}

}  // namespace sluice
