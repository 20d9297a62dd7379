add_subdirectory(data)

find_package(nlohmann_json CONFIG REQUIRED)
sluice_library(trainer FOLDERS learn
  PUBLIC sluice_ops sluice_trainer_data
  PRIVATE sluice_client sluice_collective sluice_server sluice_proto sluice_files
    nlohmann_json::nlohmann_json)
