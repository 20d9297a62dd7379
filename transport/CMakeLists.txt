sluice_library(messages FOLDER messages PUBLIC sluice_core sluice_proto)
sluice_library(transport PUBLIC sluice_messages sluice_serde gRPC::grpc++
  PRIVATE absl::synchronization)
