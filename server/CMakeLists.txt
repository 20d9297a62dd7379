add_subdirectory(params)

# The engine includes no gRPC header. The two services put it on the network.
sluice_library(engine PUBLIC sluice_params sluice_messages)
sluice_sources(checkpoint_files ${CMAKE_CURRENT_SOURCE_DIR}/checkpoint)
target_sources(sluice_engine PRIVATE ${checkpoint_files})
find_package(tomlplusplus CONFIG REQUIRED)
target_link_libraries(sluice_engine PRIVATE sluice_files tomlplusplus::tomlplusplus)
sluice_library(fluid FOLDER fluid PUBLIC sluice_engine sluice_serde PRIVATE sluice_files)
sluice_library(server FOLDER rpc PUBLIC sluice_engine sluice_fluid sluice_transport)
find_package(prometheus-cpp CONFIG REQUIRED)
target_link_libraries(sluice_server PRIVATE prometheus-cpp::core)
target_compile_definitions(sluice_server PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
