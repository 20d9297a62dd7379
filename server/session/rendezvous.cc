#include "server/session/rendezvous.h"

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cluster/rank_names.h"
#include "cluster/rendezvous_rules.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

class Rendezvous::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(Timer& timer) : timer_(timer) {}

  void Meet(const v1::MeetRequest& request, uint64_t client, Deadline deadline, Done done) {
    Change([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      const absl::Status status = Serve(request, client, deadline, done);
      if (!status.ok()) Reply(done, status);
    });
  }

  void ClientLost(uint64_t client) {
    Change([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      for (auto held = clients_.lower_bound({client, 0});
           held != clients_.end() && held->first == client;
           held = clients_.lower_bound({client, 0})) {
        OnMemberLost(held->second);
      }
    });
  }

  void Shutdown(const absl::Status& why) {
    Change([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      stopped_ = why.ok() ? Unavailable("the server is stopping") : why;
      while (!tickets_.empty()) End(tickets_.begin()->second.meeting, stopped_);
    });
  }

 private:
  // The most memory that all meetings together may hold.
  static constexpr size_t kMaxBytes = 256 * kMiB;
  // What a rank, a value or a waiting request costs beyond its own bytes.
  static constexpr size_t kEntryBytes = 512;
  // How long after its last deadline a full meeting still answers a repeated request.
  static constexpr std::chrono::seconds kLinger{60};

  using Name = std::tuple<std::string, int, int>;

  struct Member {
    RingJoin join;
    uint64_t ticket = 0;
    uint64_t client = 0;
    Deadline deadline;
    Done done;  // Set while the rank waits for the others.
    RankAssignment assignment;
  };

  struct PendingFetch {
    Done done;
    Timer::Id alarm;
  };

  struct Meeting {
    Name name;
    std::string title;
    bool full = false;
    std::map<int, Member> members;
    std::set<int> lost;
    BootstrapInfo bootstrap;
    std::map<std::string, std::string> values;
    std::map<std::pair<std::string, uint64_t>, PendingFetch> fetches;  // By key and ticket.
    Timer::Id alarm = {Deadline::max(), 0};
  };

  using MeetingPtr = std::shared_ptr<Meeting>;

  struct MemberRef {
    MeetingPtr meeting;
    int rank;
  };

  // Runs `change` under the lock, then sends the replies that it made.
  void Change(const std::function<void()>& change) {
    decltype(replies_) replies;
    {
      const MutexLock lock(mutex_);
      change();
      replies.swap(replies_);
    }
    for (auto& [done, result] : replies) done(std::move(result));
  }

  void Reply(Done& done, absl::StatusOr<v1::MeetResponse> result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (done) replies_.emplace_back(std::exchange(done, nullptr), std::move(result));
  }

  // Runs `on_alarm` under the lock at `when`, if the meeting is still there.
  Timer::Id SetAlarm(const MeetingPtr& meeting, Deadline when,
                     std::function<void(const MeetingPtr&)> on_alarm) {
    return timer_.Schedule(when, [state = weak_from_this(), weak = std::weak_ptr(meeting),
                                  on_alarm = std::move(on_alarm)] {
      const std::shared_ptr<State> self = state.lock();
      if (self == nullptr) return;
      self->Change([&] {
        const MeetingPtr alive = weak.lock();
        if (alive != nullptr && !alive->members.empty()) on_alarm(alive);
      });
    });
  }

  absl::Status Charge(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (bytes_ + bytes + kEntryBytes > kMaxBytes) {
      return ResourceExhausted("the rings that are forming on this server already hold ",
                               FormatBytes(bytes_), " of the ", FormatBytes(kMaxBytes), " allowed");
    }
    bytes_ += bytes + kEntryBytes;
    return absl::OkStatus();
  }

  void Refund(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { bytes_ -= bytes + kEntryBytes; }

  absl::Status Serve(const v1::MeetRequest& request, uint64_t client, Deadline deadline, Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    RETURN_IF_ERROR(stopped_);
    if (request.ticket() == 0) return InvalidArgument("a meeting request needs a ticket");
    const auto held = tickets_.find(request.ticket());
    if (held == tickets_.end()) {
      if (request.has_join()) return Join(request, client, deadline, done);
      return FailedPrecondition("this attempt to form the ring is over, or never began here");
    }
    const MeetingPtr meeting = held->second.meeting;
    Member& member = meeting->members.at(held->second.rank);
    if (request.has_join()) {
      if (!request.join().probe()) {
        // The rank may have come back through another client.
        clients_.erase({std::exchange(member.client, client), member.ticket});
        clients_.emplace(client, member.ticket);
      }
      if (request.join().probe() || meeting->full) {
        Reply(done, JoinResponse(*meeting, member));
      } else {
        Reply(member.done, Superseded());
        member.done = std::exchange(done, nullptr);
      }
      return absl::OkStatus();
    }
    if (!meeting->full) return FailedPrecondition(meeting->title, " still waits for ranks");
    if (request.has_post()) return Post(*meeting, request.post(), done);
    return Fetch(meeting, {request.fetch(), request.ticket()}, deadline, done);
  }

  static absl::Status Superseded() { return Aborted("the request was sent again"); }

  static v1::MeetResponse JoinResponse(const Meeting& meeting, const Member& member) {
    v1::MeetResponse response;
    *response.mutable_invitation() = meeting.bootstrap;
    *response.mutable_seat() = member.assignment;
    return response;
  }

  static absl::Status CheckFits(const Meeting& meeting, const RingJoin& join) {
    RETURN_IF_ERROR(CheckJoinsAgree(meeting.members.begin()->second.join, join));
    const auto other = meeting.members.find(join.rank());
    if (other == meeting.members.end()) return absl::OkStatus();
    return InvalidArgument("rank ", join.rank(), " is used twice, on ",
                           Quote(other->second.join.node()), " and on ", Quote(join.node()),
                           "; give each process its own rank, and each job its own name");
  }

  absl::Status Join(const v1::MeetRequest& request, uint64_t client, Deadline deadline, Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const RingJoin& join = request.join();
    RETURN_IF_ERROR(CheckJoin(join));
    const Name name(join.job(), join.ring(), join.generation());
    if (const auto found = forming_.find(name); found != forming_.end()) {
      const absl::Status fits = Annotate(CheckFits(*found->second, join), found->second->title);
      if (!fits.ok()) End(found->second, fits);
      RETURN_IF_ERROR(fits);
    }
    if (join.probe()) {
      Reply(done, v1::MeetResponse());
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Charge(join.ByteSizeLong()));
    MeetingPtr& slot = forming_[name];
    if (slot == nullptr) slot = std::make_shared<Meeting>(Meeting{name, RingName(join)});
    const MeetingPtr meeting = slot;
    meeting->members[join.rank()] = {join, request.ticket(), client, deadline,
                                     std::exchange(done, nullptr)};
    meeting->lost.erase(join.rank());
    tickets_[request.ticket()] = {meeting, join.rank()};
    clients_.emplace(client, request.ticket());
    if (meeting->members.size() == join.world()) {
      Complete(meeting);
    } else if (deadline < meeting->alarm.first) {
      GiveUpAt(meeting, deadline);
    }
    return absl::OkStatus();
  }

  // The ring cannot form once one rank gives up, so all of them learn who was missing.
  void GiveUpAt(const MeetingPtr& meeting, Deadline deadline) {
    timer_.Cancel(meeting->alarm);
    const auto give_up = [this](const MeetingPtr& late) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      if (late->full) return;
      std::vector<int> missing;
      for (int rank = 0; rank < late->members.begin()->second.join.world(); ++rank) {
        if (!late->members.contains(rank)) missing.push_back(rank);
      }
      const std::vector<int> lost(late->lost.begin(), late->lost.end());
      End(late, DeadlineExceeded(late->title, ": ", NameRanks(missing), " did not arrive in time",
                                 lost.empty() ? "" : Cat(" (", NameRanks(lost), " came and left)"),
                                 "; check that every rank runs, with the same job, ring, "
                                 "generation and addresses, or raise the timeout"));
    };
    meeting->alarm = SetAlarm(meeting, deadline, give_up);
  }

  void Complete(const MeetingPtr& meeting) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<const RingJoin*> joins;
    Deadline last = Clock::now();
    for (const auto& [rank, member] : meeting->members) {
      joins.push_back(&member.join);
      last = std::max(last, member.deadline);
    }
    const absl::StatusOr<std::vector<RankAssignment>> assignments = AssignRanks(joins);
    if (!assignments.ok()) return End(meeting, Annotate(assignments.status(), meeting->title));
    forming_.erase(meeting->name);
    meeting->full = true;
    meeting->bootstrap = joins.front()->invitation();
    for (auto& [rank, member] : meeting->members) {
      member.assignment = (*assignments)[rank];
      Reply(member.done, JoinResponse(*meeting, member));
    }
    timer_.Cancel(meeting->alarm);
    meeting->alarm = SetAlarm(meeting, std::min(last, Deadline::max() - kLinger) + kLinger,
                              [this](const MeetingPtr& old) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                                End(old, DeadlineExceeded(old->title, " took too long to form"));
                              });
  }

  absl::Status Post(Meeting& meeting, const v1::MeetRequest::Post& post, Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!meeting.values.contains(post.key())) {
      RETURN_IF_ERROR(Charge(post.key().size() + post.value().size()));
      meeting.values[post.key()] = post.value();
    } else if (meeting.values[post.key()] != post.value()) {
      return AlreadyExists(meeting.title, " has another value for ", Quote(post.key()));
    }
    v1::MeetResponse response;
    response.set_value(post.value());
    auto waiting = meeting.fetches.lower_bound({post.key(), 0});
    while (waiting != meeting.fetches.end() && waiting->first.first == post.key()) {
      AnswerFetch(meeting, (waiting++)->first, response);
    }
    Reply(done, v1::MeetResponse());
    return absl::OkStatus();
  }

  absl::Status Fetch(const MeetingPtr& meeting, const std::pair<std::string, uint64_t>& id,
                     Deadline deadline, Done& done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (const auto found = meeting->values.find(id.first); found != meeting->values.end()) {
      v1::MeetResponse response;
      response.set_value(found->second);
      Reply(done, std::move(response));
      return absl::OkStatus();
    }
    if (!meeting->lost.empty()) return RanksLeftError(*meeting);
    AnswerFetch(*meeting, id, Superseded());
    RETURN_IF_ERROR(Charge(id.first.size()));
    const auto give_up = [this, id](const MeetingPtr& late) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      AnswerFetch(*late, id, DeadlineExceeded(late->title, ": nobody posted ", Quote(id.first)));
    };
    meeting->fetches[id] = {std::exchange(done, nullptr), SetAlarm(meeting, deadline, give_up)};
    return absl::OkStatus();
  }

  void AnswerFetch(Meeting& meeting, const std::pair<std::string, uint64_t>& id,
                   absl::StatusOr<v1::MeetResponse> result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto node = meeting.fetches.extract(id);
    if (node.empty()) return;
    timer_.Cancel(node.mapped().alarm);
    Refund(node.key().first.size());
    Reply(node.mapped().done, std::move(result));
  }

  void FailFetches(Meeting& meeting, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (!meeting.fetches.empty()) AnswerFetch(meeting, meeting.fetches.begin()->first, why);
  }

  static absl::Status RanksLeftError(const Meeting& meeting) {
    return Aborted(meeting.title, ": ", NameRanks({meeting.lost.begin(), meeting.lost.end()}),
                   " left during start-up");
  }

  void RemoveMember(Meeting& meeting, int rank, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto node = meeting.members.extract(rank);
    Member& member = node.mapped();
    Reply(member.done, why);
    Refund(member.join.ByteSizeLong());
    clients_.erase({member.client, member.ticket});
    tickets_.erase(member.ticket);
  }

  // Removes a rank whose client is gone. Until the meeting is full, another process may still join
  // with that rank.
  void OnMemberLost(uint64_t ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const MemberRef ref = tickets_.at(ticket);
    Meeting& meeting = *ref.meeting;
    const Deadline deadline = meeting.members.at(ref.rank).deadline;
    meeting.lost.insert(ref.rank);
    const absl::Status why =
        meeting.full && meeting.fetches.empty() ? Cancelled("left") : RanksLeftError(meeting);
    RemoveMember(meeting, ref.rank, why);
    FailFetches(meeting, why);
    if (meeting.members.empty()) return End(ref.meeting, why);
    if (meeting.full || deadline != meeting.alarm.first) return;
    Deadline first = Deadline::max();
    for (const auto& [rank, member] : meeting.members) first = std::min(first, member.deadline);
    GiveUpAt(ref.meeting, first);
  }

  // Takes the pointer by value, since it erases the entries that others point into.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  void End(MeetingPtr meeting, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    timer_.Cancel(meeting->alarm);
    FailFetches(*meeting, why);
    while (!meeting->members.empty()) RemoveMember(*meeting, meeting->members.begin()->first, why);
    for (const auto& [key, value] : meeting->values) Refund(key.size() + value.size());
    if (!meeting->full) forming_.erase(meeting->name);
  }

  Timer& timer_;

  Mutex mutex_;
  std::map<Name, MeetingPtr> forming_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, MemberRef> tickets_ ABSL_GUARDED_BY(mutex_);
  // Pairs of a client's id and one of its tickets.
  std::set<std::pair<uint64_t, uint64_t>> clients_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<Done, absl::StatusOr<v1::MeetResponse>>> replies_ ABSL_GUARDED_BY(mutex_);
};

Rendezvous::Rendezvous(Timer& timer) : state_(std::make_shared<State>(timer)) {}

Rendezvous::~Rendezvous() { Shutdown(absl::OkStatus()); }

void Rendezvous::Meet(const v1::MeetRequest& request, uint64_t client, Deadline deadline,
                      Done done) {
  state_->Meet(request, client, deadline, std::move(done));
}

void Rendezvous::ClientLost(uint64_t client) { state_->ClientLost(client); }

void Rendezvous::Shutdown(const absl::Status& why) { state_->Shutdown(why); }

}  // namespace sluice
