# Sluice::sluice, the library that users link. It is shared and exports only what the installed
# headers declare, so that Sluice's private names, its generated messages and its copy of the CUDA
# runtime never meet those of the program that uses it.

# Writes a linker version script that exports the classes and functions that `ARGN` declare at the
# start of a line.
function(sluice_write_exports path)
  set(names)
  foreach(header ${ARGN})
    file(READ ${header} text)
    string(REPLACE "[[nodiscard]] " "" text "${text}")
    string(REGEX MATCHALL "\n(class|struct) [A-Za-z0-9]+ [:{]" classes "${text}")
    string(REGEX MATCHALL "\n[A-Za-z][A-Za-z0-9_:<>,*& ]* [A-Z][A-Za-z0-9]*\\(" functions "${text}")
    foreach(declaration ${classes} ${functions})
      string(REGEX MATCH "([A-Za-z0-9]+)( [:{]|\\()$" ignored "${declaration}")
      list(APPEND names ${CMAKE_MATCH_1})
    endforeach()
  endforeach()
  list(REMOVE_DUPLICATES names)
  set(patterns "")
  foreach(name ${names})
    # A mangled name starts with its length, so Encode does not match EncodeRows. K is for const.
    string(LENGTH ${name} length)
    string(APPEND patterns "    _ZN6sluice${length}${name}*; _ZNK6sluice${length}${name}*;\n")
  endforeach()
  file(CONFIGURE OUTPUT ${path} CONTENT "{\n  global:\n${patterns}  local: *;\n};\n")
endfunction()

file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/sluice/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(exports ${PROJECT_BINARY_DIR}/exports.map)
sluice_write_exports(${exports} ${headers})

add_library(sluice_shared SHARED)
add_library(Sluice::sluice ALIAS sluice_shared)
# These define the public names. The linker takes the rest from their dependencies.
foreach(part core serde cluster transport server client collective executor)
  target_sources(sluice_shared PRIVATE $<TARGET_OBJECTS:sluice_${part}>)
  target_link_libraries(sluice_shared PRIVATE sluice_${part})
endforeach()
target_link_libraries(sluice_shared PUBLIC absl::status absl::statusor absl::time gRPC::grpc++)
target_compile_features(sluice_shared PUBLIC cxx_std_20)
target_include_directories(sluice_shared SYSTEM
  INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(sluice_shared PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)
if(SLUICE_SANITIZE)
  target_link_options(sluice_shared PUBLIC -fsanitize=${SLUICE_SANITIZE})
else()
  target_link_options(sluice_shared PRIVATE LINKER:--no-undefined)
endif()
# Options structs may grow in a minor release, so programs are then compiled again.
set_target_properties(sluice_shared PROPERTIES
  OUTPUT_NAME sluice EXPORT_NAME sluice LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
