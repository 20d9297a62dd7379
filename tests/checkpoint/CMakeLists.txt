sluice_test(checkpoint sluice_client sluice_server)
target_compile_definitions(checkpoint_test PRIVATE
  SLUICE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
