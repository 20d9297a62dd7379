# How Sluice itself is built for the wheel.
get_filename_component(folder $ENV{SLUICE_WHEEL_PREFIX} DIRECTORY)
set(SLUICE_CUDA ON CACHE STRING "")
set(SLUICE_CUBLAS_DIR /usr/local/cuda/lib64 CACHE PATH "")
set(SLUICE_BUNDLED_LICENSES ${folder}/licenses CACHE PATH "")
set(CMAKE_CXX_COMPILER_LAUNCHER ccache CACHE STRING "")
set(CMAKE_CUDA_COMPILER_LAUNCHER ccache CACHE STRING "")
set(CMAKE_REQUIRE_FIND_PACKAGE_Gloo ON CACHE BOOL "")
set(CMAKE_CXX_FLAGS "-include ${CMAKE_CURRENT_LIST_DIR}/glibc_2_17.h" CACHE STRING "")
# Only the header of NCCL is wanted, and the toolchain's folder has others too.
file(COPY ${folder}/toolchain/include/nccl.h DESTINATION ${folder}/nccl)
set(SLUICE_NCCL_INCLUDE_DIR ${folder}/nccl CACHE PATH "")
# libgcc_s stays shared, because glibc ends threads through it.
foreach(kind EXE MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS "-static-libstdc++ -Wl,--gc-sections -Wl,--as-needed" CACHE STRING "")
endforeach()
