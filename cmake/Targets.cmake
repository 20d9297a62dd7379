add_custom_target(sluice_check_layers
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_LIST_DIR}/CheckLayers.cmake
  COMMENT "Checking what each folder includes")

# Gives `target` the project's include paths, warnings and sanitizers.
function(sluice_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE
    ${PROJECT_BINARY_DIR}/generated ${SLUICE_XXHASH_INCLUDE_DIR})
  target_compile_definitions(${target} PRIVATE SLUICE_WITH_CUDA=$<BOOL:${SLUICE_WITH_CUDA}>)
  # Contraction is off so that results do not depend on the compiler or the processor.
  set(flags -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare -ffp-contract=off)
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    list(APPEND flags -Wthread-safety)
  else()
    # GCC 12 reports these inside the standard library's own string and variant code.
    list(APPEND flags -Wno-restrict -Wno-maybe-uninitialized)
    # Otherwise GCC inlines no external function in position-independent code.
    list(APPEND flags -fno-semantic-interposition)
  endif()
  if(SLUICE_WERROR)
    list(APPEND flags -Werror)
  endif()
  if(SLUICE_SANITIZE)
    list(APPEND flags -fsanitize=${SLUICE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
    target_link_options(${target} PUBLIC -fsanitize=${SLUICE_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# The C++ files in `folder`, and its CUDA files in a GPU build.
function(sluice_sources out folder)
  set(patterns ${folder}/*.cc)
  if(SLUICE_WITH_CUDA)
    list(APPEND patterns ${folder}/*.cu)
  endif()
  file(GLOB files CONFIGURE_DEPENDS ${patterns})
  set(${out} ${files} PARENT_SCOPE)
endfunction()

# sluice_library(NAME [FOLDERS dirs...] [PUBLIC libs...] [PRIVATE libs...]) builds sluice_NAME, once
# something needs it, from those folders or else from the current one.
function(sluice_library name)
  cmake_parse_arguments(arg "" "" "FOLDERS;PUBLIC;PRIVATE" ${ARGN})
  if(NOT arg_FOLDERS)
    set(arg_FOLDERS .)
  endif()
  add_library(sluice_${name} STATIC EXCLUDE_FROM_ALL)
  foreach(folder ${arg_FOLDERS})
    get_filename_component(path ${folder} ABSOLUTE)
    sluice_sources(files ${path})
    target_sources(sluice_${name} PRIVATE ${files})
  endforeach()
  add_dependencies(sluice_${name} sluice_check_layers)
  sluice_configure(sluice_${name})
  target_link_libraries(sluice_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# sluice_test(NAME libs...) builds NAME_test from the current folder. Tests in suites whose name
# starts with Gpu get the label "gpu"; the others get NAME.
function(sluice_test name)
  sluice_sources(files ${CMAKE_CURRENT_SOURCE_DIR})
  add_executable(${name}_test ${files})
  if(SLUICE_SANITIZE MATCHES thread)
    target_sources(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests/tsan_suppressions.cc)
  endif()
  sluice_configure(${name}_test)
  target_link_libraries(${name}_test PRIVATE ${ARGN} sluice_test_support GTest::gtest_main)
  gtest_discover_tests(${name}_test TEST_FILTER "-Gpu*" DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${name} TIMEOUT 300)
  gtest_discover_tests(${name}_test TEST_FILTER "Gpu*" DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS gpu TIMEOUT 300)
endfunction()
