# What `cmake --install` installs.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(programs)
if(SLUICE_PROGRAMS)
  set(programs pserver trainer sluice)
  install(TARGETS ${programs})
endif()
# Dependencies outside the system's folders, such as conda's, are still found after installing.
set_target_properties(sluice_shared ${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS sluice_shared EXPORT SluiceTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/sluice TYPE INCLUDE)
install(FILES proto/checkpoint.proto proto/rendezvous.proto proto/send_recv.proto proto/sluice.proto
  DESTINATION ${CMAKE_INSTALL_DATADIR}/sluice/proto)

set(doc_dir ${CMAKE_INSTALL_DATAROOTDIR}/doc/sluice-ps)
install(FILES LICENSE README.md DESTINATION ${doc_dir})
install(DIRECTORY docs monitoring DESTINATION ${doc_dir})

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Sluice)
install(EXPORT SluiceTargets NAMESPACE Sluice:: DESTINATION ${config_dir})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/SluiceConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
configure_file(cmake/SluiceConfig.cmake.in ${PROJECT_BINARY_DIR}/SluiceConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/SluiceConfig.cmake
  ${PROJECT_BINARY_DIR}/SluiceConfigVersion.cmake DESTINATION ${config_dir})
