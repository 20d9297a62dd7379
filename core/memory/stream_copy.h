#pragma once

#include <cstddef>

namespace sluice {

// Copies like memcpy, with writes that bypass the CPU's cache. Use it to fill, piece by piece, a
// destination too large for the cache: it saves reading each line before overwriting it. memcpy
// bypasses the cache only when a single call is that large.
void StreamCopy(void* to, const void* from, size_t size);

// Copies like memcpy, with reads that leave little in the CPU's cache. Use it to read a large
// source piece by piece, so that the source does not push the destination out of the cache.
void CopyFromUncached(void* to, const void* from, size_t size);

}  // namespace sluice
