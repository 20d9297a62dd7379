#pragma once

#include "sluice/client.h"

namespace sluice::test {

// Client::Connect, which also notes the servers for FetchStatus. old_tests.py puts it in place of
// Client::Connect in release 1's tests.
absl::StatusOr<Client> ConnectAndNoteServers(ClientOptions options);

}  // namespace sluice::test
