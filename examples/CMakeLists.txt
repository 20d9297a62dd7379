# Each file is a program that uses only the installed headers.
file(GLOB examples CONFIGURE_DEPENDS *.cc)
foreach(source ${examples})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  sluice_configure(${name})
  target_link_libraries(${name} PRIVATE Sluice::sluice)
endforeach()
