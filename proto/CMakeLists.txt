# Messages only. The services are served and called through gRPC's generic API, so that payloads
# stay in slices.
file(GLOB schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
foreach(schema ${schemas})
  string(REGEX REPLACE "\\.proto$" "" stem ${schema})
  add_custom_command(
    OUTPUT ${generated}/${stem}.pb.cc ${generated}/${stem}.pb.h
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated}
            ${PROJECT_SOURCE_DIR}/${schema}
    DEPENDS ${PROJECT_SOURCE_DIR}/${schema})
  list(APPEND sources ${generated}/${stem}.pb.cc)
endforeach()

add_library(sluice_proto STATIC ${sources})
target_include_directories(sluice_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(sluice_proto PUBLIC protobuf::libprotobuf)
# Generated files reuse the names of their static variables.
set_target_properties(sluice_proto PROPERTIES UNITY_BUILD OFF)
