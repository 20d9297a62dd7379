# libFuzzer targets. They need Clang, and SLUICE_SANITIZE with fuzzer-no-link in it.
add_library(sluice_fuzz_harness OBJECT harness.cc)
sluice_configure(sluice_fuzz_harness)
target_link_libraries(sluice_fuzz_harness PUBLIC sluice_core)
add_library(sluice_fuzz_mutator OBJECT mutate_message.cc)
sluice_configure(sluice_fuzz_mutator)
target_link_libraries(sluice_fuzz_mutator PUBLIC protobuf::libprotobuf)
add_custom_target(fuzzers)

# sluice_fuzzer(NAME libs...) builds NAME_fuzzer from NAME.cc, and a test that runs it briefly.
function(sluice_fuzzer name)
  add_executable(${name}_fuzzer ${name}.cc)
  sluice_configure(${name}_fuzzer)
  target_link_libraries(${name}_fuzzer PRIVATE sluice_fuzz_harness ${ARGN})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
  add_test(NAME Fuzz.${name} COMMAND ${name}_fuzzer -seed=1 -max_total_time=5 -close_fd_mask=2
                                   -entropic=0 corpus/${name})
  set_tests_properties(Fuzz.${name} PROPERTIES LABELS fuzz TIMEOUT 300)
endfunction()

sluice_fuzzer(checkpoint sluice_fuzz_mutator sluice_engine)
sluice_fuzzer(data_readers sluice_trainer_data sluice_cluster)
sluice_fuzzer(data_socket sluice_transport)
sluice_fuzzer(tensor_files sluice_files)
sluice_fuzzer(wire sluice_fuzz_mutator sluice_fluid sluice_transport sluice_files)
target_sources(wire_fuzzer PRIVATE wire_script.cc ../server/rpc/metrics_server.cc)
