sluice_sources(files ${CMAKE_CURRENT_SOURCE_DIR})
add_executable(sluice ${files})
sluice_configure(sluice)
find_package(nlohmann_json CONFIG REQUIRED)
target_link_libraries(sluice PRIVATE sluice_flags sluice_proto nlohmann_json::nlohmann_json)
target_link_libraries(sluice PRIVATE
  sluice_bench sluice_collective sluice_client sluice_server sluice_files)
