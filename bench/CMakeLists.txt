# Benchmarks for developers. suite/ is `sluice bench`, which is always built.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER lists EXCLUDE REGEX /suite/CMakeLists.txt$)
foreach(list ${lists})
  get_filename_component(folder ${list} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
