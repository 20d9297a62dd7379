find_package(benchmark CONFIG REQUIRED)
add_executable(params_bench params_bench.cc)
sluice_configure(params_bench)
target_link_libraries(params_bench PRIVATE sluice_params benchmark::benchmark_main)
