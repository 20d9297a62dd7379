cmake_minimum_required(VERSION 3.22)
project(Sluice VERSION 0.1.0 LANGUAGES C CXX)

set(SLUICE_CUDA AUTO CACHE STRING "Build the GPU paths: ON, OFF or AUTO")
set(SLUICE_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")
option(SLUICE_TESTS "Build tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(SLUICE_PYTHON "Build the Python module, which needs nanobind" OFF)
option(SLUICE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# A folder uses only the folders before it.
foreach(folder proto core serde transport server client collective executor bench/suite
               cmd/flags cmd/pserver cmd/trainer cmd/sluice)
  add_subdirectory(${folder})
endforeach()

if(SLUICE_PYTHON)
  add_subdirectory(python)
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()

if(SLUICE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  if(NOT SLUICE_SANITIZE)
    add_subdirectory(bench)
  endif()
endif()
