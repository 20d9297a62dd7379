#include "cmd/sluice/cluster_contact.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "cmd/sluice/status_report.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/clock.h"
#include "transport/messages/cluster_map.h"

namespace sluice {
namespace {

// Servers exit when they are removed, so a silent one is soon passed over. Each round of the
// servers doubles the wait, which gives slow ones their turn.
constexpr absl::Duration kFirstPatience = absl::Milliseconds(200);

}  // namespace

absl::StatusOr<v1::ServerStatus::Cluster> ClusterContact::Ask(const v1::Request& request) {
  const Deadline deadline = After(options_.timeout);
  absl::Duration patience = std::min(kFirstPatience, options_.timeout);
  for (size_t asked = 1;; ++asked, ++next_) {
    absl::StatusOr<v1::ServerStatus::Cluster> answer = AskNext(request, patience);
    if (!IsDown(answer.status())) return answer;
    contact_.reset();
    absl::SleepFor(kAskEvery);
    const absl::Duration left = absl::FromChrono(deadline - Clock::now());
    if (left < kAskEvery) {
      return Annotate(answer.status(), Cat("gave up after ", FormatSeconds(options_.timeout)));
    }
    if (asked % options_.servers.size() == 0) patience *= 2;
    patience = std::min(patience, left);
  }
}

v1::Request ClusterContact::StatusRequest() {
  v1::Request request;
  request.mutable_get_status();
  return request;
}

absl::StatusOr<v1::ServerStatus::Cluster> ClusterContact::AskNext(const v1::Request& request,
                                                                  absl::Duration patience) {
  if (!contact_) {
    ClientOptions one = options_;
    one.servers = {options_.servers[next_ % options_.servers.size()]};
    one.timeout = patience;
    ASSIGN_OR_RETURN(std::vector<ServerContact> contacts, ServerContact::ForEach(one));
    contact_ = std::move(contacts[0]);
  }
  ASSIGN_OR_RETURN(const v1::Response response, contact_->Ask(request));
  if (!response.status().has_cluster()) {
    return FailedPrecondition("server ", contact_->address(), " is in no cluster; start it with ",
                              "the job's --cluster");
  }
  const absl::Status is_current = Remember(response.status().cluster());
  if (!is_current.ok()) return Annotate(is_current, Cat("server ", contact_->address()));
  return response.status().cluster();
}

absl::Status ClusterContact::Remember(const v1::ServerStatus::Cluster& answer) {
  if (newest_.epoch() != 0 && answer.map().id() != newest_.id())
    return Unavailable("it is in another cluster");
  if (answer.map().epoch() < newest_.epoch()) {
    return Unavailable("it has not learnt the cluster's newest map",
                       answer.arbiter_error().empty() ? "" : ": ", answer.arbiter_error());
  }
  newest_ = answer.map();
  for (const MapServer& server : newest_.servers()) {
    if (std::ranges::count(options_.servers, server.address()) == 0)
      options_.servers.push_back(server.address());
  }
  return absl::OkStatus();
}

}  // namespace sluice
