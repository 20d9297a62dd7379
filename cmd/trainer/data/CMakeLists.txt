find_package(nlohmann_json CONFIG REQUIRED)
sluice_library(trainer_data PUBLIC sluice_core PRIVATE nlohmann_json::nlohmann_json)
