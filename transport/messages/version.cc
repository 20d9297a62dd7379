#include "transport/messages/version.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "transport/messages/spans.h"

namespace sluice {

Version Version::Current() {
  return {.number = SLUICE_VERSION,
          .capabilities = {kHeldPushes, kReviews, kEdits, kRowForms, kChunkSizes, kMoreDTypes,
                           kDeltas, kClusters}};
}

bool Version::Has(std::string_view capability) const {
  return capability.empty() ||
         std::find(capabilities.begin(), capabilities.end(), capability) != capabilities.end();
}

std::string Version::Name() const {
  return number.empty() ? "release 1" : "version " + Quote(number);
}

absl::Status MissingCapability(const v1::Request& request, std::string_view capability,
                               const Version& client, const std::string& server_address,
                               const Version& server) {
  return Unimplemented(OpName(request.op_case()), " needs the capability ", Quote(capability),
                       ", which server ", server_address, " lacks: it is ", server.Name(),
                       " and this client is ", client.Name(), "; upgrade the server");
}

absl::Status UnknownOperation(const std::string& client, const std::string& server) {
  return Unimplemented("this server does not know the request: it is ", server,
                       " and the client is ", client, "; upgrade the server");
}

}  // namespace sluice
