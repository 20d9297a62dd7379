#pragma once

#include <string>

#include "client/call/sequencer.h"
#include "sluice/scope.h"

namespace sluice {

// Decides where the elements of a call's results go.
struct Destination {
  // The scope's own dense tensor of that name, if results are written in place.
  absl::StatusOr<LoDTensor> Existing(const std::string& name) const;

  // Memory for a dense result: the existing tensor's, which must fit, or new.
  absl::StatusOr<Buffer> ForDense(const std::string& name, DType dtype, const Dims& dims) const;
  // The same for the float32 rows of a lookup. Their number varies from batch to batch, so a tensor
  // that does not fit is replaced, unless `never_replaces` is set.
  absl::StatusOr<Buffer> ForRows(const std::string& name, const Dims& dims) const;
  // As ForDense, for a value of any kind.
  absl::StatusOr<Buffer> For(const std::string& name, const v1::Value& shape) const;

  // Makes the call wait for the kernels that may still use the tensor that it will overwrite.
  void Protect(const std::string& name, Fence& fence) const;

  Scope scope;
  Place place;
  bool in_place = false;
  bool never_replaces = false;
};

}  // namespace sluice
