# Libraries that several folders use. A folder finds its own private ones.
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(glog CONFIG REQUIRED)
# Current protobuf ships a CMake package; Debian 12's needs CMake's own module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_path(SLUICE_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# gRPC's headers use Abseil's mutex. In a release build of current Abseil, such as conda-forge's, it
# lacks a function that only code without NDEBUG calls.
function(sluice_check_debug_mutex)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES absl::synchronization)
  check_cxx_source_compiles([[
    #undef NDEBUG
    #include <absl/synchronization/mutex.h>
    int main() { absl::Mutex mutex; }]] SLUICE_ABSL_HAS_DEBUG_MUTEX)
endfunction()
sluice_check_debug_mutex()
if(NOT SLUICE_ABSL_HAS_DEBUG_MUTEX)
  add_compile_definitions(NDEBUG)
endif()

set(SLUICE_WITH_CUDA OFF)
if(SLUICE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # A driver that is older than the toolkit runs machine code but refuses PTX. So each family of
    # GPUs since Turing gets machine code, and the PTX is only for those that come later.
    set(sluice_default_architectures OFF)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
      set(sluice_default_architectures ON)
      set(CMAKE_CUDA_ARCHITECTURES 75 80-real 90-real)
    endif()
    set(CMAKE_CUDA_STANDARD 17)
    # The static runtime opens the driver on first use, so binaries start without one.
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
    enable_language(CUDA)
    if(sluice_default_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
    endif()
    find_package(CUDAToolkit REQUIRED)
    set(SLUICE_WITH_CUDA ON)
  elseif(NOT SLUICE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "SLUICE_CUDA is ON but nvcc was not found; put it on PATH or set CUDACXX")
  endif()
endif()
message(STATUS "Sluice GPU support: ${SLUICE_WITH_CUDA}")
