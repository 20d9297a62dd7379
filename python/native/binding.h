#pragma once

// What the parts of sluice._native share. The package in python/sluice is its only caller, and
// python/sluice/_native.pyi describes it.
//
// Sluice's own threads never take the GIL. So no destructor here can deadlock with them, and none
// of them can be caught by the interpreter's shutdown.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "core/status.h"
#include "sluice/options.h"
#include "sluice/pending.h"
#include "sluice/scope.h"

namespace sluice::python {

namespace nb = nanobind;

// Raises the sluice.Error for a failure.
void Check(const absl::Status& status);

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Whether this process was forked from one that had started Sluice's threads. It has none of them,
// and their locks may be held for ever.
bool Forked();
// Raises if Forked(). Call it before anything that starts or needs those threads.
void ClaimProcess();

// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // At exit, Python ends a daemon thread here by unwinding it, which would abort the process.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// Lets go of the Python arrays that Sluice has finished with. Requires the GIL.
void ReleaseReturnedArrays();

// Reads a dict of options. A key that is missing or None leaves its field as it is.
class Options {
 public:
  explicit Options(nb::dict values) : values_(std::move(values)) {}

  template <typename T>
  void Read(const char* key, T& field) const {
    const nb::object value = values_.get(key, nb::none());
    if (value.is_none() || nb::try_cast(value, field)) return;
    throw nb::type_error(Cat(key, " cannot be ", nb::repr(value).c_str()).c_str());
  }
  // Reads a duration that is given in seconds.
  void Read(const char* key, std::optional<absl::Duration>& field) const;
  void Read(const char* key, absl::Duration& field) const;
  // Reads a place that is given as the number of a GPU.
  void Read(const char* key, Place& field) const;
  // Reads a CUDA stream that is given as its address.
  void Read(const char* key, Stream& field) const;
  // Reads an enum that is given as its number.
  template <typename Enum>
  void ReadEnum(const char* key, Enum& field) const {
    int number = static_cast<int>(field);
    Read(key, number);
    field = static_cast<Enum>(number);
  }
  void ReadCredentials(Credentials& credentials) const;

 private:
  nb::dict values_;
};

// Work in flight. Python waits for it in short turns, and handles signals in between.
struct Call {
  Pending pending;
  Scope results;
};

// Runs `work`, which may block, on a thread of its own. What it captured is released before the
// call finishes. If Python stops waiting, it goes on until its own deadline.
Pending InBackground(std::function<absl::Status()> work);

// Python's reference to a Client, a Server or a Communicator. Calls in flight hold others.
template <typename T>
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    // In a forked child the object is leaked, because its destructor would wait for threads that
    // the child does not have.
    if (Forked()) new (std::nothrow) auto(std::move(slot_));
  }

  // Makes the object in the background. Get may be called once that has succeeded.
  Call Open(std::function<absl::StatusOr<T>()> make) {
    ClaimProcess();
    slot_ = std::make_shared<std::optional<T>>();
    return {InBackground([slot = slot_, make = std::move(make)] {
      ASSIGN_OR_RETURN(*slot, make());
      return absl::OkStatus();
    })};
  }

  Call Close() {
    ClaimProcess();
    return {InBackground([slot = std::move(slot_)] { return absl::OkStatus(); })};
  }

  std::shared_ptr<T> Get() const {
    ClaimProcess();
    if (slot_ == nullptr) Check(FailedPrecondition("it has been closed"));
    return {slot_, &**slot_};
  }

  // Calls `work` with the object, in the background.
  template <typename Work>
  Call Run(Work work, Scope results = {}) const {
    return {InBackground([object = Get(), work = std::move(work)] { return work(*object); }),
            std::move(results)};
  }

 private:
  std::shared_ptr<std::optional<T>> slot_;
};

DType DTypeNamed(std::string_view name);

void BindVariables(nb::module_& module);
void BindClient(nb::module_& module);
void BindCommunicator(nb::module_& module);
void BindExit(nb::module_& module);
void BindLog(nb::module_& module);

}  // namespace sluice::python
