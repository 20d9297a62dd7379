# For the wheel, CMake finds libraries only among those that tools/wheel/libraries has built. One of
# this machine would tie the wheel to this machine's glibc.
set(CMAKE_PREFIX_PATH $ENV{SLUICE_WHEEL_PREFIX})
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
set(CMAKE_PROGRAM_PATH $ENV{SLUICE_WHEEL_PREFIX}/bin)
set(ENV{PKG_CONFIG_LIBDIR} $ENV{SLUICE_WHEEL_PREFIX}/lib/pkgconfig)
set(OPENSSL_USE_STATIC_LIBS ON)
