#pragma once

#include <cstddef>

#include "sluice/client.h"

// The defaults for bulk data, from where the servers are and how many cores this process has.
namespace sluice {

// Whether the client asks for sockets in place of its bulk lanes.
bool UsesSockets(const ClientOptions& options);

size_t DefaultChunkBytes(const ClientOptions& options, int cores);

// Those that are one client's to use. A job whose servers are on loopback has all its trainers
// here.
int ShareOfCores(const ClientOptions& options, int cores, int trainers);

// To each server.
int DefaultBulkLanes(const ClientOptions& options, int cores);

int BulkLanesOfPartition(int partitions, int cores);

}  // namespace sluice
