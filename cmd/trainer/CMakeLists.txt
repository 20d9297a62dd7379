add_executable(trainer main.cc)
sluice_configure(trainer)
target_link_libraries(trainer PRIVATE sluice_trainer sluice_flags sluice_collective sluice_server)
