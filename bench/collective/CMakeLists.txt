foreach(name allreduce_bench rendezvous_bench)
  add_executable(${name} ${name}.cc)
  sluice_configure(${name})
  target_link_libraries(${name} PRIVATE
    sluice_collective sluice_backends sluice_client sluice_server sluice_proto)
endforeach()
