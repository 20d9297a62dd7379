#pragma once

#include <cstddef>

#include "sluice/client.h"

// The defaults for bulk data, from where the servers are and how many cores this process has.
namespace sluice {

size_t DefaultChunkBytes(const ClientOptions& options, int cores);

// To each server.
int DefaultBulkLanes(const ClientOptions& options, int cores);

}  // namespace sluice
