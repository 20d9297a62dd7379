# Builds release 1's C++ tests against any build's public headers and shared library. old_tests.py
# prepares the sources and sets these variables:
#
#   OLD_SOURCE         Release 1's tree, without the tests that are left out or exempt
#   SLUICE_INCLUDE     The folder of the public headers under test
#   SLUICE_LIBRARY     The libsluice.so under test
#   SUITES             The folders of OLD_SOURCE/tests to build
#   PSERVER_AS_SERVER  Whether sluice::Server stands for the pserver program beside the tests
cmake_minimum_required(VERSION 3.22)
project(SluiceRelease1Tests LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)
find_package(CUDAToolkit QUIET)
include(GoogleTest)
enable_testing()

if(PSERVER_AS_SERVER)
  include_directories(pserver_as_server)
endif()
include_directories(shim ${SLUICE_INCLUDE} ${OLD_SOURCE} ${PROJECT_BINARY_DIR})
add_compile_options(-O0 -ffp-contract=off -ffunction-sections)
add_link_options(LINKER:--gc-sections)
add_compile_definitions(NDEBUG SLUICE_WITH_GLOO=1 SLUICE_WITH_CUDA=$<BOOL:${CUDAToolkit_FOUND}>
  SLUICE_SOURCE_DIR="${OLD_SOURCE}" SLUICE_FIXTURES="${OLD_SOURCE}/tests/checkpoint/fixtures")

set(schemas proto/rendezvous.proto proto/send_recv.proto proto/sluice.proto)
list(TRANSFORM schemas REPLACE "\\.proto$" .pb.cc OUTPUT_VARIABLE messages)
list(TRANSFORM messages PREPEND ${PROJECT_BINARY_DIR}/)
# Lite messages register no descriptors, which would collide with the library's.
add_custom_command(OUTPUT ${messages} WORKING_DIRECTORY ${OLD_SOURCE}
  COMMAND protobuf::protoc -I. --cpp_out=lite:${PROJECT_BINARY_DIR} ${schemas})

# The private helpers that the tests use to make and check values.
set(helpers core/hash.cc core/memory_budget.cc core/path.cc core/shape.cc core/stream_copy.cc
  core/text.cc serde/slices.cc
  tests/support/process.cc tests/support/relay.cc tests/support/testing.cc)
if(CUDAToolkit_FOUND)
  list(APPEND helpers core/gpu_cuda.cc)
  link_libraries(CUDA::cudart_static)
else()
  list(APPEND helpers core/gpu_absent.cc)
endif()
list(TRANSFORM helpers PREPEND ${OLD_SOURCE}/)
# A helper must not define a public name, or the tests would call it and not the library.
set_source_files_properties(${OLD_SOURCE}/core/gpu_cuda.cc ${OLD_SOURCE}/core/gpu_absent.cc
  PROPERTIES COMPILE_DEFINITIONS GpuCount=Release1GpuCount)
add_library(support STATIC ${helpers} shim/shim.cc ${messages})
target_link_libraries(support PUBLIC ${SLUICE_LIBRARY} absl::statusor absl::strings absl::time
  gRPC::grpc++ protobuf::libprotobuf GTest::gmock)

foreach(suite ${SUITES})
  file(GLOB sources CONFIGURE_DEPENDS ${OLD_SOURCE}/tests/${suite}/*.cc)
  add_executable(${suite}_test ${sources})
  set_target_properties(${suite}_test PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${suite}_test PRIVATE support GTest::gtest_main)
  gtest_discover_tests(${suite}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${suite} TIMEOUT 300)
endforeach()
