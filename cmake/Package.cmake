# The .deb that `cpack` makes. Debian has an unrelated `sluice`, a pipe tool, which an upgrade would
# put in the place of a package of that name, and whose command has the same path as ours.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME sluice-ps)
set(CPACK_DEBIAN_PACKAGE_CONFLICTS sluice)
set(CPACK_PACKAGE_CONTACT "The Sluice project")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "Sluice moves tensors between training processes. This package has the
pserver, trainer and sluice commands, and the C++ library with its headers.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# Depends comes from the libraries that the binaries link.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# What find_package(Sluice) needs, most of it because gRPC's CMake package does.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libabsl-dev, libc-ares-dev, libgrpc++-dev, libprotobuf-dev, \
libre2-dev, libssl-dev, pkg-config, protobuf-compiler-grpc, zlib1g-dev")

include(CPack)
