#include "executor/all_reduce.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "core/status.h"
#include "core/text.h"
#include "executor/replica.h"

namespace sluice::executor {
namespace {

// The op that sums one bucket of gradients. Which of them are sparse is known only when it runs.
class BucketSum {
 public:
  BucketSum(Collectives& collectives, std::vector<std::string> names)
      : collectives_(&collectives), names_(std::move(names)) {}

  absl::Status operator()(OpContext& context) {
    std::vector<Stream> streams(context.place_count());
    for (int place = 0; place < streams.size(); ++place)
      streams[place] = context.On(place).stream();
    std::map<DType, std::vector<int>> dense;
    for (int member = 0; member < names_.size(); ++member) {
      RETURN_IF_ERROR(CheckKinds(context, member));
      if (const auto* tensor = std::get_if<LoDTensor>(&context.input(member))) {
        dense[tensor->dtype()].push_back(member);
      } else {
        RETURN_IF_ERROR(SumSparse(context, member, streams));
      }
    }
    for (const auto& [dtype, members] : dense) {
      RETURN_IF_ERROR(members.size() == 1
                          ? collectives_->Sum(All<LoDTensor>(context, members[0]), streams)
                          : SumFused(context, dtype, members, streams));
    }
    return absl::OkStatus();
  }

 private:
  template <typename T>
  static std::vector<T> All(OpContext& context, int member) {
    std::vector<T> values(context.place_count());
    for (int place = 0; place < values.size(); ++place) {
      values[place] = std::get<T>(context.On(place).input(member));
    }
    return values;
  }

  absl::Status CheckKinds(OpContext& context, int member) const {
    const VariableKind kind = KindOf(context.input(member));
    for (int place = 0; place < context.place_count(); ++place) {
      const VariableKind other = KindOf(context.On(place).input(member));
      if (other == kind && kind != VariableKind::kNcclId) continue;
      return InvalidArgument(Quote(names_[member]), " must be dense on every place or sparse on ",
                             "every place, but on place ", place, " it is ", NameOf(other));
    }
    return absl::OkStatus();
  }

  absl::Status SumSparse(OpContext& context, int member, const std::vector<Stream>& streams) {
    std::vector<SelectedRows> rows = All<SelectedRows>(context, member);
    RETURN_IF_ERROR(collectives_->Gather(rows, streams));
    for (int place = 0; place < rows.size(); ++place) {
      context.On(place).Set(member, std::move(rows[place]));
    }
    return absl::OkStatus();
  }

  // Packs the members end to end and sums once. The results are views of the packed memory.
  absl::Status SumFused(OpContext& context, DType dtype, const std::vector<int>& members,
                        const std::vector<Stream>& streams) {
    std::vector<Recycler>& memory = memory_[dtype];
    memory.resize(streams.size());
    std::vector<LoDTensor> packed(streams.size());
    for (int place = 0; place < packed.size(); ++place) {
      ASSIGN_OR_RETURN(packed[place], Pack(context.On(place), dtype, members, memory[place]));
    }
    return collectives_->Sum(packed, streams);
  }

  static absl::StatusOr<LoDTensor> Pack(OpContext& context, DType dtype,
                                        const std::vector<int>& members, Recycler& memory) {
    int64_t count = 0;
    for (const int member : members) count += std::get<LoDTensor>(context.input(member)).numel();
    ASSIGN_OR_RETURN(LoDTensor packed, memory.Allocate(dtype, {count}, context.place()));
    size_t offset = 0;
    for (const int member : members) {
      const auto& gradient = std::get<LoDTensor>(context.input(member));
      if (gradient.dtype() != dtype) return InvalidArgument("places disagree on a dtype");
      const Buffer part = packed.buffer().Slice(offset, gradient.buffer().size());
      offset += part.size();
      RETURN_IF_ERROR(QueueCopy(part, gradient.buffer(), context.stream()));
      ASSIGN_OR_RETURN(LoDTensor view, LoDTensor::Wrap(dtype, gradient.dims(), part));
      RETURN_IF_ERROR(view.SetLoD(gradient.lod()));
      context.Set(member, std::move(view));
    }
    return packed;
  }

  Collectives* collectives_;
  std::vector<std::string> names_;
  std::map<DType, std::vector<Recycler>> memory_;
};

// Copies a program op by op, adding the buckets' ops.
class BucketFiller {
 public:
  BucketFiller(Collectives& collectives, size_t limit) : collectives_(collectives), limit_(limit) {}

  void AddOp(Op op) {
    const auto waits = [&](const std::string& name) { return open_.contains(name); };
    if (std::any_of(op.inputs.begin(), op.inputs.end(), waits)) Close();
    program_.push_back(std::move(op));
  }

  void AddGradient(const std::string& name, size_t bytes) {
    if (bytes_ + bytes > limit_) Close();
    members_.push_back(name);
    open_.insert(name);
    bytes_ += bytes;
    if (bytes_ >= limit_) Close();
  }

  Program Finish() {
    Close();
    return std::move(program_);
  }

 private:
  void Close() {
    if (members_.empty()) return;
    const std::string more = members_.size() > 1 ? Cat(" and ", members_.size() - 1, " more") : "";
    Op op{.name = Cat("allreduce ", members_.front(), more),
          .inputs = members_,
          .outputs = members_,
          .run = BucketSum(collectives_, members_),
          .joint = true};
    op.outputs.emplace_back("@collectives");
    program_.push_back(std::move(op));
    members_.clear();
    open_.clear();
    bytes_ = 0;
  }

  Collectives& collectives_;
  const size_t limit_;
  Program program_;
  std::vector<std::string> members_;
  absl::flat_hash_set<std::string> open_;
  size_t bytes_ = 0;
};

absl::flat_hash_map<std::string, size_t> LastWrites(const Program& program,
                                                    const GradientSizes& sizes) {
  absl::flat_hash_map<std::string, size_t> last;
  for (size_t i = 0; i < program.size(); ++i) {
    for (const std::string& name : program[i].outputs) {
      if (sizes.contains(name)) last[name] = i;
    }
  }
  for (const Op& op : program) {
    if (!op.joint) continue;
    for (const std::string& name : op.inputs) last.erase(name);
  }
  return last;
}

}  // namespace

Program InsertAllReduces(Program program, const GradientSizes& sizes, size_t bucket_bytes,
                         Collectives& collectives) {
  const absl::flat_hash_map<std::string, size_t> last = LastWrites(program, sizes);
  BucketFiller filler(collectives, bucket_bytes);
  for (size_t i = 0; i < program.size(); ++i) {
    std::vector<std::string> finished;
    for (const std::string& name : program[i].outputs) {
      const auto found = last.find(name);
      if (found != last.end() && found->second == i) finished.push_back(name);
    }
    filler.AddOp(std::move(program[i]));
    for (const std::string& name : finished) {
      filler.AddGradient(name, sizes.at(name).value_or(bucket_bytes));
    }
  }
  return filler.Finish();
}

}  // namespace sluice::executor
