sluice_test(config sluice_client sluice_server sluice_files)
target_compile_definitions(config_test PRIVATE
  SLUICE_EXAMPLE_CONFIG="${PROJECT_SOURCE_DIR}/examples/pserver.toml")
