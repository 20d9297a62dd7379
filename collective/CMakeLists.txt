sluice_library(collective FOLDERS . backend bootstrap failure
  PUBLIC sluice_core sluice_cluster
  PRIVATE sluice_proto sluice_client sluice_server ${CMAKE_DL_LIBS})

find_package(Eigen3 CONFIG REQUIRED)
find_package(Gloo CONFIG QUIET)
# Only the header: the library is opened on first use.
if(SLUICE_WITH_CUDA)
  find_path(SLUICE_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()

target_link_libraries(sluice_collective PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
if(Gloo_FOUND)
  target_link_libraries(sluice_collective PRIVATE gloo)
else()
  message(STATUS "Gloo was not found: collectives between CPU processes are unsupported")
endif()
# What tests and benchmarks need to know and to call the back ends directly.
add_library(sluice_backends INTERFACE)
target_compile_definitions(sluice_backends INTERFACE
  SLUICE_WITH_GLOO=$<BOOL:${Gloo_FOUND}> SLUICE_WITH_NCCL=$<BOOL:${SLUICE_NCCL_INCLUDE_DIR}>)
if(SLUICE_NCCL_INCLUDE_DIR)
  target_include_directories(sluice_backends SYSTEM INTERFACE ${SLUICE_NCCL_INCLUDE_DIR})
endif()
target_link_libraries(sluice_collective PRIVATE $<BUILD_INTERFACE:sluice_backends>)
