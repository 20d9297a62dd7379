sluice_library(messages FOLDERS messages PUBLIC sluice_core sluice_proto)
sluice_library(transport PUBLIC sluice_messages sluice_serde gRPC::grpc++)
