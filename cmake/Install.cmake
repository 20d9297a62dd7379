# A wheel holds the Python module and the three commands. Any other installation holds the commands.
include(GNUInstallDirs)

set(commands_dir ${CMAKE_INSTALL_BINDIR})
if(SKBUILD)
  set(commands_dir ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS sluice_python LIBRARY DESTINATION sluice)
endif()
foreach(command pserver trainer sluice)
  if(TARGET ${command})
    install(TARGETS ${command} RUNTIME DESTINATION ${commands_dir})
  endif()
endforeach()
