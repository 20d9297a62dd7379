find_package(CLI11 CONFIG REQUIRED)
sluice_library(flags PUBLIC sluice_cluster PRIVATE CLI11::CLI11)
target_compile_definitions(sluice_flags PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
# Parsing runs once, and CLI11 takes three times as long to compile with optimisation.
target_compile_options(sluice_flags PRIVATE -O0)
