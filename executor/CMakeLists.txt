sluice_library(executor
  PUBLIC sluice_core absl::inlined_vector
  PRIVATE sluice_client sluice_collective)

find_package(Eigen3 CONFIG REQUIRED)
sluice_library(ops FOLDERS ops PUBLIC sluice_executor
  PRIVATE sluice_params Eigen3::Eigen ${CMAKE_DL_LIBS})
# Lets loops with a square root use vectors.
target_compile_options(sluice_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>)
if(SLUICE_SANITIZE)
  # Eigen is unusably slow without inlining.
  target_compile_options(sluice_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()
if(SLUICE_WITH_CUDA)
  set(SLUICE_CUBLAS_DIR ${CUDAToolkit_LIBRARY_DIR} CACHE PATH
    "Where programs look for cuBLAS if the loader does not find it")
  target_compile_definitions(sluice_ops PRIVATE SLUICE_CUBLAS_DIR="${SLUICE_CUBLAS_DIR}")
endif()
