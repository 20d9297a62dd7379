#pragma once

#include <string>

#include "sluice/program.h"

// The layers of a wide-and-deep model, for the CPU and for CUDA. Each struct names a layer's
// variables. Backward reads the gradients of its outputs and writes those of its inputs.
namespace sluice::ops {

// Sums sequences of embedding rows. A row is a wide weight followed by deep values.
struct Embedding {
  Program Forward() const;
  // Writes GradientOf(table) as SelectedRows.
  Program Backward(const std::string& wide_gradient) const;

  std::string table;
  int slots = 1;        // Sequences in a sample.
  std::string ids;      // int64 [n], on the host.
  std::string rows;     // [n, 1 + dim]: the rows of those ids.
  std::string index;    // int32: the sequences end to end, as positions in `ids`.
  std::string offsets;  // int32 [samples * slots + 1]: where each sequence starts in `index`.
  std::string dense;    // [samples, d].
  // Outputs.
  std::string features;  // [samples, slots * dim + d]: the sums, then `dense`.
  std::string wide;      // [samples, 1]: the sum of the sample's wide weights.
};

// output = input * weight + bias, with weight [inputs, outputs] and bias [1, outputs].
struct Linear {
  Program Forward() const;
  Program Backward() const;

  std::string input;
  std::string weight;
  std::string bias;
  std::string output;
  bool relu = false;
};

// The mean logistic loss of logits = deep + wide, all [samples, 1].
struct LogLoss {
  Program Forward() const;
  // The gradients of `deep` and `wide` are equal, and only the first is written.
  Program Backward() const;

  std::string deep;
  std::string wide;
  std::string labels;
  // Outputs.
  std::string logits;
  std::string loss;
};

// Sets `name` to a copy of `value`.
Op Constant(const std::string& name, LoDTensor value);

}  // namespace sluice::ops
