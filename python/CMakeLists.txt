find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(sluice_python NB_SUPPRESS_WARNINGS ${abi} ${sources})
sluice_configure(sluice_python)
target_compile_definitions(sluice_python PRIVATE SLUICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(sluice_python PRIVATE sluice_collective sluice_client sluice_server)
# PyTorch and grpcio bring their own protobuf, Abseil and CUDA runtime, which must not bind to ours.
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit_*; PyModExport_*; local: *; };\n")
target_link_options(sluice_python PRIVATE LINKER:--version-script=${exports})

# With the build folder's python/ on PYTHONPATH, the package runs from the sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/sluice)
set_target_properties(sluice_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD ON)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/sluice
  sluice/*.py sluice/torch)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/sluice/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
