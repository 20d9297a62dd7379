#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "sluice/variable.h"

// What each fuzzer defines, and what they share.
namespace sluice::fuzz {

// Valid inputs to start from. They are written into the corpus folder, the first argument that is
// no flag.
std::vector<std::string> Seeds();

// Any input must give a result or an error: no crash, no leak, no hang and no failed Require.
void TestOne(std::string_view input);

// Ends the process, so that libFuzzer keeps the input.
void Require(bool holds, std::string_view what);
void RequireOk(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

// Removes the first byte of `input`, and returns it. 0 if there is none.
uint8_t TakeByte(std::string_view& input);
// Removes and returns what comes before `separator`, or everything.
std::string_view TakeUntil(std::string_view& input, std::string_view separator);

// A copy in memory of exactly that size, so that ASan sees a read past its end.
Buffer ExactCopy(std::string_view bytes);

// Small variables of every kind that has elements: plain tensors, then one with LoD, then rows.
std::vector<NamedVariable> SampleVariables();
// Whether the two agree in everything, bit for bit.
bool Identical(const Variable& a, const Variable& b);

// An empty folder of this process's own, removed when it exits.
const std::string& ScratchFolder();

}  // namespace sluice::fuzz
