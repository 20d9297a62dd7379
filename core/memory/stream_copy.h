#pragma once

#include <cstddef>

namespace sluice {

// memcpy whose writes bypass the cache. For a piece of a destination too large to stay there, that
// saves reading each line before overwriting it. memcpy only does so when one call is that large.
void StreamCopy(void* to, const void* from, size_t size);

// The reverse: memcpy from a piece of a large source, which it keeps from pushing the destination
// out of the cache.
void CopyFromUncached(void* to, const void* from, size_t size);

}  // namespace sluice
