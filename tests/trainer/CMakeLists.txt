find_package(nlohmann_json CONFIG REQUIRED)
sluice_test(trainer sluice_trainer sluice_server sluice_client nlohmann_json::nlohmann_json)
add_dependencies(trainer_test trainer pserver sluice)
