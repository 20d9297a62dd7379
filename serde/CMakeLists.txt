sluice_library(serde PUBLIC sluice_core gRPC::grpc++)
