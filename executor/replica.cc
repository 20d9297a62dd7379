#include "executor/replica.h"

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::executor {
namespace {

// Joint ops get a stream of their own, after those that a program can name.
constexpr int kJointStream = kMaxStreams;

// Null for a variable without elements.

absl::StatusOr<Variable> WithElements(const Variable& variable, LoDTensor elements) {
  if (const auto* rows = std::get_if<SelectedRows>(&variable)) {
    return SelectedRows::Wrap(rows->rows_buffer(), rows->height(), std::move(elements));
  }
  return elements;
}

bool LivesIn(const Variable& variable, Place place) {
  const LoDTensor* elements = ElementsOf(variable);
  return elements == nullptr || elements->place() == place;
}

}  // namespace

absl::StatusOr<Variable> CopyVariable(const Variable& variable, Place place, Stream stream) {
  const LoDTensor* elements = ElementsOf(variable);
  if (elements == nullptr) return variable;
  ASSIGN_OR_RETURN(LoDTensor copy, elements->CopyTo(place, stream));
  return WithElements(variable, std::move(copy));
}

absl::Status QueueCopy(const Buffer& to, const Buffer& from, Stream stream) {
  if (from.size() == 0) return absl::OkStatus();
  const Place place = to.place().is_cuda() ? to.place() : from.place();
  if (place.is_cuda()) {
    return gpu::CopyAsync(place.device, to.data(), from.data(), from.size(), stream);
  }
  std::memcpy(to.data(), from.data(), from.size());
  return absl::OkStatus();
}

absl::StatusOr<LoDTensor> Recycler::Allocate(DType dtype, Dims dims, Place place) {
  constexpr size_t kMaxBlocks = 4;
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  Buffer* block = std::find_if(blocks_.begin(), blocks_.end(), [](const Buffer& held) {
    return held.size() == 0 || held.unique();
  });
  if (block == blocks_.end()) {
    block = blocks_.size() < kMaxBlocks ? &blocks_.emplace_back() : &blocks_.back();
    *block = Buffer();
  }
  if (block->size() < bytes || block->place() != place) {
    // A size that has grown once is likely to vary, so leave it room.
    const size_t slack = block->size() > 0 ? bytes / 4 : 0;
    ASSIGN_OR_RETURN(*block, Buffer::Allocate(bytes + slack, place));
  }
  return LoDTensor::Wrap(dtype, std::move(dims), block->Slice(0, bytes));
}

absl::StatusOr<Replica> Replica::Create(const Graph& graph, Place place, Scope scope,
                                        const std::vector<std::string>& host_variables) {
  Replica replica(graph, place, std::move(scope));
  replica.slots_.resize(graph.variables().size());
  for (int variable = 0; variable < replica.slots_.size(); ++variable) {
    replica.slots_[variable].place = place;
    if (graph.variables()[variable].reads_initial) replica.initial_.push_back(variable);
  }
  for (const std::string& name : host_variables) {
    if (const int found = graph.Find(name); found >= 0) replica.slots_[found].place = Place::Host();
  }
  if (place.is_cuda()) RETURN_IF_ERROR(replica.CreateStreams());
  return replica;
}

int Replica::StreamIndexOf(int op) const {
  return graph_->op(op).joint ? kJointStream : graph_->op(op).stream_index;
}

absl::Status Replica::CreateStreams() {
  streams_.resize(kJointStream + 1);
  done_.resize(graph_->size());
  ASSIGN_OR_RETURN(streams_[0], gpu::NewStream(place_.device));
  ASSIGN_OR_RETURN(loaded_, gpu::Event::Create(place_.device));
  for (int op = 0; op < graph_->size(); ++op) {
    const int stream_index = StreamIndexOf(op);
    if (streams_[stream_index] == nullptr) {
      ASSIGN_OR_RETURN(streams_[stream_index], gpu::NewStream(place_.device));
    }
    const std::span<const int> next = graph_->successors()[op];
    if (std::any_of(next.begin(), next.end(),
                    [&](int other) { return StreamIndexOf(other) != stream_index; })) {
      ASSIGN_OR_RETURN(done_[op], gpu::Event::Create(place_.device));
    }
  }
  return absl::OkStatus();
}

absl::Status Replica::Load(const Feed& feed) {
  samples_ = feed.samples;
  for (const int variable : initial_) slots_[variable].value.reset();
  for (const NamedVariable& fed : feed.variables) {
    const int variable = graph_->Find(fed.name);
    if (variable < 0 || !graph_->variables()[variable].reads_initial) {
      return InvalidArgument("feed ", Quote(fed.name), ": no op would read it");
    }
    if (slots_[variable].value) return InvalidArgument("feed ", Quote(fed.name), " is given twice");
    RETURN_IF_ERROR(Import(variable, fed.value));
  }
  for (const int variable : initial_) {
    if (!slots_[variable].value) RETURN_IF_ERROR(LoadFromScope(variable));
  }
  bool recorded = false;
  for (size_t stream_index = 1; stream_index < streams_.size(); ++stream_index) {
    if (streams_[stream_index] == nullptr) continue;
    if (!std::exchange(recorded, true)) RETURN_IF_ERROR(loaded_.Record(streams_[0].get()));
    RETURN_IF_ERROR(loaded_.Block(streams_[stream_index].get()));
  }
  return absl::OkStatus();
}

absl::Status Replica::LoadFromScope(int variable) {
  const std::string_view name = graph_->variables()[variable].name;
  absl::StatusOr<Variable> found = scope_.FindLocal(name);
  if (found.ok() && LivesIn(*found, slots_[variable].place)) {
    slots_[variable].value = *std::move(found);
    return absl::OkStatus();
  }
  found = scope_.Find(name);
  if (!found.ok()) {
    return NotFound("the program reads ", Quote(name), ", which is neither fed nor in the scope");
  }
  return Import(variable, *found);
}

// Puts `value` in the variable's slot. The value belongs to the user, so it is copied unless no op
// can change it.
absl::Status Replica::Import(int variable, const Variable& value) {
  Slot& slot = slots_[variable];
  const LoDTensor* from = ElementsOf(value);
  if (from == nullptr ||
      (graph_->variables()[variable].writes == 0 && LivesIn(value, slot.place))) {
    slot.value = value;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(LoDTensor copy, slot.memory.Allocate(from->dtype(), from->dims(), slot.place));
  RETURN_IF_ERROR(copy.SetLoD(from->lod()));
  const Stream stream = streams_.empty() ? nullptr : streams_[0].get();
  RETURN_IF_ERROR(QueueCopy(copy.buffer(), from->buffer(), stream));
  if (from->place().is_cuda() && !slot.place.is_cuda()) {
    RETURN_IF_ERROR(gpu::Synchronize(from->place().device, stream));
  }
  ASSIGN_OR_RETURN(slot.value, WithElements(value, std::move(copy)));
  return absl::OkStatus();
}

absl::Status Replica::BeforeOp(int op) const {
  if (!place_.is_cuda()) return absl::OkStatus();
  for (const int before : graph_->predecessors()[op]) {
    if (StreamIndexOf(before) != StreamIndexOf(op))
      RETURN_IF_ERROR(done_[before]->Block(stream(op)));
  }
  return absl::OkStatus();
}

absl::Status Replica::AfterOp(int op) const {
  return place_.is_cuda() && done_[op] ? done_[op]->Record(stream(op)) : absl::OkStatus();
}

absl::Status Replica::Synchronize() const {
  absl::Status status;
  for (const std::shared_ptr<CUstream_st>& stream : streams_) {
    if (stream != nullptr) status.Update(gpu::Synchronize(place_.device, stream.get()));
  }
  return status;
}

void Replica::Store(bool everything) const {
  const auto store = [&](int variable) {
    const Graph::VariableFacts& facts = graph_->variables()[variable];
    if (facts.writes > 0 && slots_[variable].value) scope_.Set(facts.name, *slots_[variable].value);
  };
  if (everything) {
    for (int variable = 0; variable < slots_.size(); ++variable) store(variable);
  } else {
    for (const int variable : initial_) store(variable);
  }
}

bool Replica::CanFetch(const std::string& name) const {
  return !IsToken(name) && (graph_->Find(name) >= 0 || scope_.Find(name).ok());
}

absl::StatusOr<Variable> Replica::Fetch(const std::string& name) const {
  const Stream stream = streams_.empty() ? nullptr : streams_[0].get();
  const int variable = graph_->Find(name);
  if (variable >= 0) return CopyVariable(*slots_[variable].value, Place::Host(), stream);
  ASSIGN_OR_RETURN(const Variable found, scope_.Find(name));
  return CopyVariable(found, Place::Host(), stream);
}

}  // namespace sluice::executor
