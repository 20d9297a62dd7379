set(generated ${PROJECT_BINARY_DIR}/generated)
set(stubs ${generated}/bench/suite/baseline.pb.cc ${generated}/bench/suite/baseline.grpc.pb.cc)
add_custom_command(
  OUTPUT ${stubs} ${generated}/bench/suite/baseline.pb.h ${generated}/bench/suite/baseline.grpc.pb.h
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated} --grpc_out ${generated}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/baseline.proto
  DEPENDS baseline.proto)
add_library(sluice_bench_stubs STATIC ${stubs})
target_include_directories(sluice_bench_stubs SYSTEM PRIVATE ${generated})
target_link_libraries(sluice_bench_stubs PUBLIC gRPC::grpc++ protobuf::libprotobuf)
set_target_properties(sluice_bench_stubs PROPERTIES UNITY_BUILD OFF)

sluice_library(bench PUBLIC sluice_core PRIVATE sluice_bench_stubs sluice_client sluice_server)
