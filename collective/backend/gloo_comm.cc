#include "collective/backend/gloo_comm.h"

#include "core/status.h"

#if SLUICE_WITH_GLOO

#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/reduce.h>
#include <gloo/types.h>

#include <csignal>
#include <cstring>

#include "collective/backend/arithmetic.h"
#include "collective/backend/gloo_context.h"
#include "collective/failure/watchdog.h"

namespace sluice::collective {
namespace {

// Turns Gloo's exceptions into a status. Gloo also raises SIGPIPE when a peer has died, so that is
// blocked meanwhile, here and in the thread that a new Gloo device starts.
absl::Status CallGloo(const std::function<void()>& call) {
  sigset_t pipe;
  sigset_t before;
  sigemptyset(&pipe);
  sigaddset(&pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe, &before);
  absl::Status status;
  try {
    call();
  } catch (const std::exception& error) {
    status = Unavailable("Gloo: ", error.what());
  }
  const timespec no_wait{};
  if (!sigismember(&before, SIGPIPE)) sigtimedwait(&pipe, nullptr, &no_wait);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return status;
}

// Gloo uses the element type only for its size.
template <typename Options>
void SetReduction(Options& options, const Buffer& in, const Buffer& out, Reduction reduction) {
  const auto set = [&]<typename T>(T) {
    const size_t count = out.size() / sizeof(T);
    if (in.data() != out.data()) options.setInput(reinterpret_cast<T*>(in.data()), count);
    options.setOutput(reinterpret_cast<T*>(out.data()), count);
  };
  switch (SizeOf(reduction.dtype)) {
    case 1:
      set(uint8_t{});
      break;
    case 2:
      set(uint16_t{});
      break;
    case 4:
      set(uint32_t{});
      break;
    default:
      set(uint64_t{});
  }
  options.setReduceFunction(CombineFor(reduction));
}

class TcpGlooComm final : public GlooComm {
 public:
  explicit TcpGlooComm(std::shared_ptr<gloo::Context> context) : context_(std::move(context)) {}

  absl::Status AllReduce(uint32_t tag, const Buffer& in, const Buffer& out,
                         Reduction reduction) override {
    return Run<gloo::AllreduceOptions>(
        tag, gloo::allreduce, [&](auto& options) { SetReduction(options, in, out, reduction); });
  }

  absl::Status Reduce(uint32_t tag, const Buffer& in, const Buffer& out,
                      Reduction reduction) override {
    return Run<gloo::ReduceOptions>(tag, gloo::reduce, [&](auto& options) {
      SetReduction(options, in, out, reduction);
      options.setRoot(0);
    });
  }

  // Gloo has no reduce-scatter that takes a tag, so it is written out here. In step s, each rank
  // sends rank + s the part that belongs to it, and adds the part that it receives from rank - s.
  absl::Status ReduceScatter(uint32_t tag, const Buffer& in, const Buffer& out,
                             Reduction reduction) override {
    constexpr uint8_t kSlotPrefix = 0x40;  // Above those of Gloo's own collectives.
    const size_t part = out.size();
    ASSIGN_OR_RETURN(const Buffer arrived, Buffer::Allocate(part));
    return CallGloo([&] {
      const int rank = context_->rank;
      const int size = context_->size;
      const auto slot = gloo::Slot::build(kSlotPrefix, tag);
      const auto source = context_->createUnboundBuffer(in.data(), in.size());
      const auto sink = context_->createUnboundBuffer(arrived.data(), part);
      for (int step = 1; step < size; ++step) {
        const int next = (rank + step) % size;
        sink->recv((rank + size - step) % size, slot, 0, part);
        source->send(next, slot, next * part, part);
        sink->waitRecv();
        CombineFor(reduction)(out.data(), step == 1 ? in.data() + rank * part : out.data(),
                              arrived.data(), part / SizeOf(reduction.dtype));
        source->waitSend();
      }
    });
  }

  absl::Status Broadcast(uint32_t tag, const Buffer& data, int root) override {
    return Run<gloo::BroadcastOptions>(tag, gloo::broadcast, [&](auto& options) {
      options.setOutput(data.data(), data.size());
      options.setRoot(root);
    });
  }

  absl::Status AllGather(uint32_t tag, const Buffer& data,
                         const std::vector<size_t>& sizes) override {
    return Run<gloo::AllgathervOptions>(
        tag, gloo::allgatherv, [&](auto& options) { options.setOutput(data.data(), sizes); });
  }

 private:
  template <typename Options, typename Collective, typename Fill>
  absl::Status Run(uint32_t tag, Collective collective, const Fill& fill) {
    return CallGloo([&] {
      Options options(context_);
      options.setTag(tag);
      fill(options);
      collective(options);
    });
  }

  const std::shared_ptr<gloo::Context> context_;
};

// Returns the addresses of this rank's pairs end to end, in the order of the peers. All addresses
// have the same size.
std::string PairAddresses(gloo::Context& context) {
  std::string all;
  for (int peer = 0; peer < context.size; ++peer) {
    if (peer == context.rank) continue;
    const std::vector<char> address = context.getPair(peer)->address().bytes();
    all.append(address.begin(), address.end());
  }
  return all;
}

}  // namespace

absl::StatusOr<std::shared_ptr<GlooComm>> GlooComm::Connect(const Options& options,
                                                            Watchdog& watchdog) {
  std::shared_ptr<InterruptibleContext> context;
  std::string own;
  RETURN_IF_ERROR(CallGloo([&] {
    context = std::make_shared<InterruptibleContext>(options.rank, options.size, options.address);
    own = PairAddresses(*context);
  }));
  watchdog.OnFailure([context] { context->Interrupt(); });
  RETURN_IF_ERROR(options.post(own));
  const size_t width = own.size() / (options.size - 1);
  for (int peer = 0; peer < options.size; ++peer) {
    if (peer == options.rank) continue;
    ASSIGN_OR_RETURN(const std::string theirs, options.fetch(peer));
    if (theirs.size() != own.size()) {
      return FailedPrecondition("rank ", peer, " uses another version of Gloo");
    }
    const char* address = theirs.data() + (options.rank - (options.rank > peer)) * width;
    RETURN_IF_ERROR(CallGloo([&] { context->getPair(peer)->connect({address, address + width}); }));
  }
  return std::make_shared<TcpGlooComm>(std::move(context));
}

}  // namespace sluice::collective

#else

namespace sluice::collective {

absl::StatusOr<std::shared_ptr<GlooComm>> GlooComm::Connect(const Options& /*options*/,
                                                            Watchdog& /*watchdog*/) {
  return Unimplemented(
      "collectives between CPU processes are unsupported: this build has no Gloo; install "
      "libgloo-dev and build again");
}

}  // namespace sluice::collective

#endif  // SLUICE_WITH_GLOO
