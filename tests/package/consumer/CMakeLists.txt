# A user's project. It takes Sluice from SLUICE_URL at SLUICE_TAG if those are set, and otherwise
# from an installation. Each .cc file beside this one is a program.
cmake_minimum_required(VERSION 3.22)
project(Consumer CXX)

if(SLUICE_URL)
  include(FetchContent)
  FetchContent_Declare(Sluice GIT_REPOSITORY ${SLUICE_URL} GIT_TAG ${SLUICE_TAG})
  FetchContent_MakeAvailable(Sluice)
else()
  find_package(Sluice 0.1 REQUIRED)
endif()

foreach(setting CMAKE_BUILD_TYPE CMAKE_CXX_STANDARD CMAKE_POSITION_INDEPENDENT_CODE
                CMAKE_RUNTIME_OUTPUT_DIRECTORY CPACK_GENERATOR)
  if(${setting})
    message(FATAL_ERROR "Sluice set ${setting} to ${${setting}}")
  endif()
endforeach()
foreach(target pserver trainer sluice core_test)
  if(TARGET ${target})
    message(FATAL_ERROR "Sluice added the target ${target}")
  endif()
endforeach()

file(GLOB sources *.cc)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE Sluice::sluice)
endforeach()
