#include "core/memory/stream_copy.h"

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <cpuid.h>
#include <emmintrin.h>
#endif

namespace sluice {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kReadAhead = 16 * kLine;

// On x86 processors that have fast string instructions, memcpy uses them, and they do better.
bool LoopBeatsMemcpy() {
#ifdef __SSE2__
  constexpr unsigned kFastStrings = 1 << 9;
  unsigned features = 0;
  unsigned other = 0;
  return __get_cpuid_count(7, 0, &other, &features, &other, &other) != 0 &&
         (features & kFastStrings) == 0;
#else
  return false;
#endif
}

}  // namespace

void StreamCopy(void* to, const void* from, size_t size) {
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
#ifdef __SSE2__
  if (size >= 16 * kLine) {
    size_t done = -reinterpret_cast<uintptr_t>(out) % kLine;
    std::memcpy(out, in, done);
    for (; done + kLine <= size; done += kLine) {
      __builtin_prefetch(in + done + kReadAhead);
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

void CopyFromUncached(void* to, const void* from, size_t size) {
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  static const bool by_loop = LoopBeatsMemcpy();
  size_t done = 0;
  for (; by_loop && done + kLine <= size; done += kLine) {
    __builtin_prefetch(in + done + kReadAhead / 2, /*rw=*/0, /*locality=*/0);
    std::memcpy(out + done, in + done, kLine);
  }
  std::memcpy(out + done, in + done, size - done);
}

}  // namespace sluice
