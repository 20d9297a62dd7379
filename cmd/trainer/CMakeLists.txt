add_subdirectory(data)

find_package(nlohmann_json CONFIG REQUIRED)
sluice_library(trainer FOLDER learn
  PUBLIC sluice_ops sluice_trainer_data
  PRIVATE sluice_client sluice_collective sluice_server sluice_proto sluice_params sluice_files
    nlohmann_json::nlohmann_json)

sluice_sources(files ${CMAKE_CURRENT_SOURCE_DIR})
add_executable(trainer ${files})
sluice_configure(trainer)
target_link_libraries(trainer PRIVATE sluice_trainer sluice_flags sluice_collective sluice_server)
