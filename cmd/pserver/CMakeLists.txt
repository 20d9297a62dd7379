add_executable(pserver heap_trimmer.cc main.cc)
sluice_configure(pserver)
target_link_libraries(pserver PRIVATE sluice_flags sluice_server gRPC::grpc++_reflection)
