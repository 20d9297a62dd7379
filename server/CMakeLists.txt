# The engine includes no gRPC header. The two services put it on the network.
sluice_library(engine FOLDERS . checkpoint config monitor replication session store training
  PUBLIC absl::any_invocable absl::function_ref sluice_cluster sluice_params sluice_messages)
find_package(tomlplusplus CONFIG REQUIRED)
target_link_libraries(sluice_engine PRIVATE sluice_files tomlplusplus::tomlplusplus)
sluice_library(fluid FOLDERS fluid PUBLIC sluice_engine sluice_serde PRIVATE sluice_files)
sluice_library(server FOLDERS cluster rpc PUBLIC sluice_engine sluice_fluid sluice_transport)
find_package(prometheus-cpp CONFIG REQUIRED)
target_link_libraries(sluice_server PRIVATE prometheus-cpp::core absl::synchronization ZLIB::ZLIB)
target_compile_definitions(sluice_server PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
