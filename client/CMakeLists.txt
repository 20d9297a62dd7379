sluice_library(client FOLDERS . call recovery store tables training
  PUBLIC sluice_core sluice_cluster PRIVATE sluice_transport sluice_params sluice_files)
find_package(nlohmann_json CONFIG REQUIRED)
target_link_libraries(sluice_client PRIVATE nlohmann_json::nlohmann_json)
