#pragma once

#include <string_view>

#include "cluster/arbiter.h"
#include "sluice/options.h"

namespace sluice {

inline constexpr std::string_view kEtcdScheme = "etcd://";

// For etcd://HOST:PORT[,HOST:PORT...]/PREFIX. It uses TLS if `tls` has a CA, and sends no token.
absl::StatusOr<std::unique_ptr<Arbiter>> NewEtcdArbiter(std::string_view url,
                                                        const Credentials& tls);

}  // namespace sluice
