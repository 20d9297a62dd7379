#if SLUICE_WITH_CUDA

#include <cublas_v2.h>
#include <dlfcn.h>

#include <map>
#include <vector>

#include "core/status.h"
#include "core/thread/mutex.h"
#include "executor/ops/device.h"

namespace sluice::ops {
namespace {

// The library, and handles that any thread may borrow. A handle is slow to make and serves one
// thread at a time. Never destroyed, since CUDA may shut down first at exit.
class Cublas {
 public:
  static Cublas& Get() {
    static auto* cublas = new Cublas();
    return *cublas;
  }

  // cuBLAS is column-major, so it is asked for the transpose: b' * a'.
  absl::Status Multiply(int device, Stream stream, Matrix a, Matrix b, Matrix product) {
    const float one = 1;
    const float zero = 0;
    RETURN_IF_ERROR(loaded_);
    ASSIGN_OR_RETURN(cublasHandle_t handle, Borrow(device));
    cublasStatus_t result = set_stream_(handle, stream);
    if (result == CUBLAS_STATUS_SUCCESS) {
      result =
          sgemm_(handle, Operation(b), Operation(a), product.columns, product.rows, a.columns, &one,
                 b.data, Stride(b), a.data, Stride(a), &zero, product.data, product.columns);
    }
    MutexLock lock(mutex_);
    idle_[device].push_back(handle);
    return Check(result);
  }

 private:
  Cublas() {
    // The next version has the same calls, and lets one build serve machines with either.
    const std::string name = Cat("libcublas.so.", CUBLAS_VER_MAJOR);
    const std::string next = Cat("libcublas.so.", CUBLAS_VER_MAJOR + 1);
    const std::string folder = SLUICE_CUBLAS_DIR "/";
    void* library = nullptr;
    for (const std::string& path : {name, folder + name, next, folder + next}) {
      if (library == nullptr) library = dlopen(path.c_str(), RTLD_LAZY);
    }
    const auto find = [&](auto& function, const char* symbol) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, symbol));
      return function != nullptr;
    };
    if (library == nullptr || !find(create_, "cublasCreate_v2") ||
        !find(set_stream_, "cublasSetStream_v2") || !find(sgemm_, "cublasSgemm_v2") ||
        !find(describe_, "cublasGetStatusString")) {
      loaded_ = FailedPrecondition("cannot load ", name, " or ", next, " (", dlerror(),
                                   "); add its folder to LD_LIBRARY_PATH");
    }
  }

  static cublasOperation_t Operation(Matrix m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }
  static int Stride(Matrix m) { return static_cast<int>(m.transposed ? m.rows : m.columns); }

  absl::Status Check(cublasStatus_t result) const {
    if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    return Internal("cuBLAS: ", describe_(result));
  }

  // Requires that `device` is the current one.
  absl::StatusOr<cublasHandle_t> Borrow(int device) {
    MutexLock lock(mutex_);
    std::vector<cublasHandle_t>& idle = idle_[device];
    cublasHandle_t handle = nullptr;
    if (idle.empty()) {
      RETURN_IF_ERROR(Check(create_(&handle)));
    } else {
      handle = idle.back();
      idle.pop_back();
    }
    return handle;
  }

  absl::Status loaded_;
  decltype(&cublasCreate_v2) create_ = nullptr;
  decltype(&cublasSetStream_v2) set_stream_ = nullptr;
  decltype(&cublasSgemm_v2) sgemm_ = nullptr;
  decltype(&cublasGetStatusString) describe_ = nullptr;

  Mutex mutex_;
  std::map<int, std::vector<cublasHandle_t>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status MultiplyWithCublas(int device, Stream stream, Matrix a, Matrix b, Matrix product) {
  return Cublas::Get().Multiply(device, stream, a, b, product);
}

}  // namespace sluice::ops

#endif  // SLUICE_WITH_CUDA
