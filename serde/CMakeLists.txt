sluice_library(serde PUBLIC sluice_core gRPC::grpc++)

# Tensor files need no gRPC.
find_package(nlohmann_json CONFIG REQUIRED)
sluice_library(files FOLDERS files PUBLIC sluice_core PRIVATE nlohmann_json::nlohmann_json)
