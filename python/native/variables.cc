// Arrays cross in both directions without a copy. Only their memory goes by DLPack: the dtype goes
// by name, since older NumPy and PyTorch releases refuse some dtypes there.

#include <nanobind/ndarray.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/tensor/shape.h"
#include "python/native/binding.h"

namespace sluice::python {
namespace {

using ForeignArray = nb::ndarray<nb::ro, nb::c_contig>;

// A Python array that Sluice reads or writes.
struct Loan {
  ForeignArray array;
  Loan* next = nullptr;
};

// Releasing an array needs the GIL, which Sluice's threads never take. They push finished loans on
// this stack for a Python thread to release. The stack has no lock, so a forked child cannot
// inherit one that is held.
std::atomic<Loan*> returned_loans = nullptr;
std::atomic<bool> interpreter_exiting = false;

void ReturnLoan(Loan* loan) {
  Loan* top = returned_loans.load();
  do {
    loan->next = top;
  } while (!returned_loans.compare_exchange_weak(top, loan));
  if (top != nullptr || interpreter_exiting) return;
  // If Python's queue of pending calls is full, the next wait for a call releases the arrays
  // instead.
  Py_AddPendingCall(
      [](void*) {
        ReleaseReturnedArrays();
        return 0;
      },
      nullptr);
}

Place PlaceOf(const ForeignArray& array) {
  const int type = array.device_type();
  if (type == nb::device::cuda::value) return Place::Cuda(array.device_id());
  if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    Check(InvalidArgument("an array must be on the CPU or on a CUDA device"));
  }
  return Place::Host();
}

LoDTensor Borrow(const ForeignArray& array, std::string_view dtype, LoD lod) {
  const Buffer buffer(const_cast<void*>(array.data()), array.nbytes(), PlaceOf(array),
                      std::shared_ptr<Loan>(new Loan{array}, ReturnLoan));
  Dims dims(array.shape_ptr(), array.shape_ptr() + array.ndim());
  LoDTensor tensor = Checked(LoDTensor::Wrap(DTypeNamed(dtype), std::move(dims), buffer));
  Check(tensor.SetLoD(std::move(lod)));
  return tensor;
}

// For an array of a library that Sluice knows nothing of.
LoDTensor BorrowAsItIs(const ForeignArray& array, LoD lod) {
  using enum nb::dlpack::dtype_code;
  // DLPack's kDLFloat8_e4m3fn and kDLFloat8_e5m2.
  if (array.dtype().code == 10) return Borrow(array, NameOf(DType::kFloat8E4M3), std::move(lod));
  if (array.dtype().code == 12) return Borrow(array, NameOf(DType::kFloat8E5M2), std::move(lod));
  const auto code = static_cast<nb::dlpack::dtype_code>(array.dtype().code);
  const char* kind = code == Int       ? "int"
                     : code == UInt    ? "uint"
                     : code == Float   ? "float"
                     : code == Bfloat  ? "bfloat"
                     : code == Complex ? "complex"
                                       : "unknown";
  return Borrow(array, code == Bool ? "bool" : Cat(kind, int{array.dtype().bits}), std::move(lod));
}

// Exposes the elements as integers of the same width where there are any, which DLPack always
// accepts.
template <typename... Framework>
nb::ndarray<Framework...> Lend(const LoDTensor& tensor) {
  const nb::capsule owner(new Buffer(tensor.buffer()), [](void* buffer) noexcept {
    if (!Forked()) delete static_cast<Buffer*>(buffer);
  });
  const std::vector<size_t> shape(tensor.dims().begin(), tensor.dims().end());
  using enum nb::dlpack::dtype_code;
  const nb::dlpack::dtype exposed = {
      static_cast<uint8_t>(tensor.dtype() == DType::kComplex128 ? Complex : Int),
      static_cast<uint8_t>(8 * SizeOf(tensor.dtype())), 1};
  const Place place = tensor.place();
  const int device_type = place.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::ndarray<Framework...>(tensor.buffer().data(), shape.size(), shape.data(), owner,
                                   nullptr, exposed, device_type, place.device);
}

// Views of consecutive rows, as many in each as `counts` says.
std::vector<LoDTensor> SplitTensor(const LoDTensor& tensor, const std::vector<int64_t>& counts) {
  std::vector<LoDTensor> parts;
  parts.reserve(counts.size());
  int64_t begin = 0;
  for (const int64_t count : counts) {
    if (count < 0 || count > RowCount(tensor.dims()) - begin)
      Check(InvalidArgument("the tensor has too few rows"));
    parts.push_back(SliceRows(tensor, begin, begin + count));
    begin += count;
  }
  return parts;
}

// Gives each list of ids as many consecutive rows of `values`.
std::vector<SelectedRows> SplitRows(const std::vector<LoDTensor>& ids, const LoDTensor& values) {
  std::vector<int64_t> counts(ids.size());
  std::ranges::transform(ids, counts.begin(), &LoDTensor::numel);
  std::vector<SelectedRows> rows;
  rows.reserve(ids.size());
  for (LoDTensor& part : SplitTensor(values, counts))
    rows.push_back(Checked(SelectedRows::Wrap(ids[rows.size()].buffer(), 0, std::move(part))));
  return rows;
}

NcclId NcclIdOf(const nb::bytes& bytes) {
  NcclId id;
  if (bytes.size() != id.bytes.size()) {
    Check(InvalidArgument("an NCCL id has ", id.bytes.size(), " bytes, not ", bytes.size()));
  }
  std::memcpy(id.bytes.data(), bytes.data(), bytes.size());
  return id;
}

}  // namespace

void ReleaseReturnedArrays() {
  for (Loan* loan = returned_loans.exchange(nullptr); loan != nullptr;) {
    delete std::exchange(loan, loan->next);
  }
}

DType DTypeNamed(std::string_view name) { return Checked(DTypeFromName(name)); }

void BindVariables(nb::module_& module) {
  nb::class_<LoDTensor>(module, "Tensor")
      .def_static("borrow", &Borrow, nb::arg().noconvert(), nb::arg(), nb::arg())
      .def_static("borrow_as_it_is", &BorrowAsItIs, nb::arg().noconvert(), nb::arg())
      .def("on_host", [](const LoDTensor& tensor) { return Checked(tensor.CopyTo(Place::Host())); })
      .def("reshape", [](const LoDTensor& tensor,
                         Dims dims) { return Checked(tensor.Reshape(std::move(dims))); })
      .def("split", &SplitTensor)
      .def("dtype", [](const LoDTensor& tensor) { return NameOf(tensor.dtype()); })
      .def("dims", &LoDTensor::dims)
      .def("lod", &LoDTensor::lod)
      .def("to_numpy", &Lend<nb::numpy>)
      .def("to_dlpack", &Lend<>);

  nb::class_<SelectedRows>(module, "Rows")
      .def_static("wrap",
                  [](const LoDTensor& rows, int64_t height, const LoDTensor& values) {
                    return Checked(SelectedRows::Wrap(rows.buffer(), height, values));
                  })
      .def_static("split", &SplitRows)
      .def("rows",
           [](const SelectedRows& sparse) {
             const auto count = static_cast<int64_t>(sparse.rows().size());
             return Checked(LoDTensor::Wrap(DType::kInt64, {count}, sparse.rows_buffer()));
           })
      .def("height", &SelectedRows::height)
      .def("values", [](const SelectedRows& sparse) { return sparse.value(); });

  nb::class_<NcclId>(module, "NcclId")
      .def_static("of", &NcclIdOf)
      .def("data", [](const NcclId& id) { return nb::bytes(id.bytes.data(), id.bytes.size()); });

  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    interpreter_exiting = true;
    ReleaseReturnedArrays();
  }));
}

}  // namespace sluice::python
