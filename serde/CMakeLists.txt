sluice_library(serde PUBLIC sluice_core gRPC::grpc++)

# Tensor files need no gRPC.
find_package(nlohmann_json CONFIG REQUIRED)
# Debian's CMake package of libzip asks for programs that its -dev package lacks.
find_path(SLUICE_ZIP_INCLUDE_DIR zip.h REQUIRED)
find_library(SLUICE_ZIP_LIBRARY zip REQUIRED)
sluice_library(files FOLDERS files PUBLIC sluice_core
  PRIVATE nlohmann_json::nlohmann_json ${SLUICE_ZIP_LIBRARY})
target_include_directories(sluice_files SYSTEM PRIVATE ${SLUICE_ZIP_INCLUDE_DIR})
