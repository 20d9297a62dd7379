#include "executor/ops/layers.h"

#include <limits>

#include "core/status.h"
#include "executor/ops/device.h"
#include "executor/replica.h"

namespace sluice::ops {
namespace {

// Reads the index and the offsets from inputs 0 and 1. Their values are not checked, because on a
// GPU they cannot be read from here.
absl::StatusOr<Sequences> InputSequences(const OpContext& context, int64_t samples, int slots,
                                         Matrix rows) {
  ASSIGN_OR_RETURN(const LoDTensor* index, InputTensor(context, 0, DType::kInt32, context.place()));
  ASSIGN_OR_RETURN(const LoDTensor* offsets,
                   InputTensor(context, 1, DType::kInt32, context.place()));
  if (offsets->numel() != samples * slots + 1) {
    return InvalidArgument(offsets->numel(), " offsets for ", samples, " samples of ", slots,
                           " sequences");
  }
  return Sequences{offsets->span<int32_t>().data(), index->span<int32_t>().data(), slots,
                   rows.columns - 1};
}

absl::Status RunPool(OpContext& context, int slots) {
  ASSIGN_OR_RETURN(const Matrix rows, InputMatrix(context, 2));
  ASSIGN_OR_RETURN(const Matrix dense, InputMatrix(context, 3));
  const int64_t samples = dense.rows;
  ASSIGN_OR_RETURN(const Sequences in, InputSequences(context, samples, slots, rows));
  const int64_t pooled = slots * in.dim;
  ASSIGN_OR_RETURN(const Matrix out, OutputMatrix(context, 0, samples, pooled + dense.columns));
  ASSIGN_OR_RETURN(const Matrix wide, OutputMatrix(context, 1, samples, 1));
  if (samples == 0) return absl::OkStatus();
  RETURN_IF_ERROR(
      Launch(context, {samples * slots, in.dim}, PoolDeep{in, rows.data, out.data, out.columns}));
  RETURN_IF_ERROR(Launch(context, {samples, 1}, PoolWide{in, rows.data, wide.data}));
  return Launch(context, dense.grid(),
                CopyColumns{dense.data, dense.columns, out.data + pooled, out.columns, nullptr});
}

absl::Status RunUnpool(OpContext& context, int slots) {
  ASSIGN_OR_RETURN(const Matrix rows, InputMatrix(context, 2));
  ASSIGN_OR_RETURN(const Matrix features, InputMatrix(context, 3));
  ASSIGN_OR_RETURN(const Matrix wide, InputMatrix(context, 4, features.rows, 1));
  ASSIGN_OR_RETURN(const LoDTensor* ids, InputTensor(context, 5, DType::kInt64, Place::Host()));
  ASSIGN_OR_RETURN(const Sequences in, InputSequences(context, features.rows, slots, rows));
  ASSIGN_OR_RETURN(LoDTensor value,
                   context.Allocate(0, DType::kFloat32, {rows.rows, rows.columns}));
  const Matrix sums(value);
  RETURN_IF_ERROR(Clear(context, sums));
  RETURN_IF_ERROR(Launch(context, {features.rows * slots, rows.columns},
                         Unpool{in, features.data, features.columns, wide.data, sums.data}));
  ASSIGN_OR_RETURN(SelectedRows gradient, SelectedRows::Wrap(ids->buffer(), 0, std::move(value)));
  context.Set(0, std::move(gradient));
  return absl::OkStatus();
}

absl::Status RunLinear(OpContext& context, bool relu) {
  ASSIGN_OR_RETURN(const Matrix input, InputMatrix(context, 0));
  ASSIGN_OR_RETURN(const Matrix weight, InputMatrix(context, 1, input.columns));
  ASSIGN_OR_RETURN(const Matrix bias, InputMatrix(context, 2, 1, weight.columns));
  ASSIGN_OR_RETURN(const Matrix out, OutputMatrix(context, 0, input.rows, weight.columns));
  RETURN_IF_ERROR(Multiply(context, input, weight, out));
  const float floor = relu ? 0 : -std::numeric_limits<float>::infinity();
  return Launch(context, out.grid(), AddBias{out.data, out.columns, bias.data, floor});
}

absl::Status RunReluGradient(OpContext& context) {
  ASSIGN_OR_RETURN(const Matrix out, InputMatrix(context, 0));
  ASSIGN_OR_RETURN(const Matrix slopes, InputMatrix(context, 1, out.rows, out.columns));
  return Launch(context, {1, out.size()}, MaskInactive{out.data, slopes.data});
}

absl::Status RunInputGradient(OpContext& context) {
  ASSIGN_OR_RETURN(const Matrix slopes, InputMatrix(context, 0));
  ASSIGN_OR_RETURN(const Matrix weight, InputMatrix(context, 1, kAnySize, slopes.columns));
  ASSIGN_OR_RETURN(const Matrix out, OutputMatrix(context, 0, slopes.rows, weight.rows));
  return Multiply(context, slopes, weight.Transposed(), out);
}

absl::Status RunWeightGradient(OpContext& context) {
  ASSIGN_OR_RETURN(const Matrix slopes, InputMatrix(context, 0));
  ASSIGN_OR_RETURN(const Matrix input, InputMatrix(context, 1, slopes.rows));
  ASSIGN_OR_RETURN(const Matrix weight, OutputMatrix(context, 0, input.columns, slopes.columns));
  ASSIGN_OR_RETURN(const Matrix bias, OutputMatrix(context, 1, 1, slopes.columns));
  RETURN_IF_ERROR(Multiply(context, input.Transposed(), slopes, weight));
  return SumRows(context, slopes, bias);
}

absl::Status RunLogLoss(OpContext& context) {
  ASSIGN_OR_RETURN(const Matrix deep, InputMatrix(context, 0, kAnySize, 1));
  ASSIGN_OR_RETURN(const Matrix wide, InputMatrix(context, 1, deep.rows, 1));
  ASSIGN_OR_RETURN(const Matrix labels, InputMatrix(context, 2, deep.rows, 1));
  ASSIGN_OR_RETURN(const Matrix loss, OutputMatrix(context, 0, 1, 1));
  ASSIGN_OR_RETURN(const Matrix logits, OutputMatrix(context, 1, deep.rows, 1));
  ASSIGN_OR_RETURN(const Matrix terms, OutputMatrix(context, 2, deep.rows, 1));
  RETURN_IF_ERROR(Launch(context, {1, deep.rows},
                         LogisticLoss{deep.data, wide.data, labels.data,
                                      static_cast<float>(deep.rows), logits.data, terms.data}));
  return SumRows(context, terms, loss);
}

absl::Status RunLogLossGradient(OpContext& context) {
  ASSIGN_OR_RETURN(const Matrix logits, InputMatrix(context, 0, kAnySize, 1));
  ASSIGN_OR_RETURN(const Matrix labels, InputMatrix(context, 1, logits.rows, 1));
  ASSIGN_OR_RETURN(const Matrix scale, InputMatrix(context, 2, 1, 1));
  ASSIGN_OR_RETURN(const Matrix slopes, OutputMatrix(context, 0, logits.rows, 1));
  return Launch(context, {1, logits.rows},
                LogisticSlope{logits.data, labels.data, scale.data, static_cast<float>(logits.rows),
                              slopes.data});
}

}  // namespace

Program Embedding::Forward() const {
  return {{"pool " + table,
           {index, offsets, rows, dense},
           {features, wide},
           [count = slots](OpContext& context) { return RunPool(context, count); }}};
}

Program Embedding::Backward(const std::string& wide_gradient) const {
  return {{"gradient of " + table,
           {index, offsets, rows, GradientOf(features), wide_gradient, ids},
           {GradientOf(table)},
           [count = slots](OpContext& context) { return RunUnpool(context, count); }}};
}

Program Linear::Forward() const {
  return {
      {"linear " + output, {input, weight, bias}, {output}, [active = relu](OpContext& context) {
         return RunLinear(context, active);
       }}};
}

Program Linear::Backward() const {
  const std::string slopes = GradientOf(output);
  Program program;
  if (relu) {
    program.push_back({"relu gradient " + output, {output, slopes}, {slopes}, RunReluGradient});
  }
  program.push_back(
      {"gradient of " + input, {slopes, weight}, {GradientOf(input)}, RunInputGradient});
  program.push_back({"gradient of " + weight,
                     {slopes, input},
                     {GradientOf(weight), GradientOf(bias)},
                     RunWeightGradient});
  return program;
}

Program LogLoss::Forward() const {
  return {{"log loss", {deep, wide, labels}, {loss, logits, loss + "@TERMS"}, RunLogLoss}};
}

Program LogLoss::Backward() const {
  return {{"gradient of " + deep,
           {logits, labels, GradientOf(loss)},
           {GradientOf(deep)},
           RunLogLossGradient}};
}

Op Constant(const std::string& name, LoDTensor value) {
  auto run = [value = std::move(value)](OpContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(const LoDTensor out, context.Allocate(0, value.dtype(), value.dims()));
    return executor::QueueCopy(out.buffer(), value.buffer(), context.stream());
  };
  return {"set " + name, {}, {name}, std::move(run)};
}

}  // namespace sluice::ops
