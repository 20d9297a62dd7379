find_package(benchmark CONFIG REQUIRED)
add_executable(serde_bench serde_bench.cc)
sluice_configure(serde_bench)
target_link_libraries(serde_bench PRIVATE sluice_serde sluice_proto benchmark::benchmark_main)
