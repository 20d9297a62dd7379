sluice_library(messages FOLDERS messages PUBLIC sluice_core sluice_proto)
target_compile_definitions(sluice_messages PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
sluice_library(transport FOLDERS . channel PUBLIC sluice_messages sluice_serde gRPC::grpc++)
