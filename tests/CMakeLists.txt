find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

sluice_library(test_support FOLDERS support PUBLIC sluice_core GTest::gtest GTest::gmock)
target_compile_definitions(sluice_test_support PRIVATE SLUICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# Test code takes far longer to optimise than to run.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O0>)

file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  get_filename_component(folder ${list} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
