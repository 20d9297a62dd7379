find_package(hwy CONFIG REQUIRED)
sluice_library(params PUBLIC sluice_core absl::inlined_vector PRIVATE hwy::hwy)
# Highway compiles this file once for each instruction set, by including it again.
set_source_files_properties(kernels.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_DEFINITIONS HWY_DISABLED_TARGETS=HWY_SSSE3)
