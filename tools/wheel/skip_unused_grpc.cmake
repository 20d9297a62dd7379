# gRPC installs only as a whole. These parts, which Sluice does not link, take a third of its build,
# so they are built from an empty file.
file(TOUCH ${PROJECT_BINARY_DIR}/empty.cc)
cmake_language(DEFER CALL set_target_properties
  grpc_unsecure grpc++_unsecure grpc++_alts grpcpp_channelz
  PROPERTIES SOURCES ${PROJECT_BINARY_DIR}/empty.cc)
