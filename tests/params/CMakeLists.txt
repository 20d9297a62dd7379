find_package(hwy CONFIG REQUIRED)
sluice_test(params sluice_params sluice_cluster hwy::hwy)
target_compile_definitions(params_test PRIVATE
  SLUICE_TORCH_STEPS="${CMAKE_CURRENT_SOURCE_DIR}/torch_steps.txt")
