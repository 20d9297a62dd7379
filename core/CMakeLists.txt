sluice_library(core FOLDERS . gpu memory tensor thread
  PUBLIC absl::status absl::statusor absl::time absl::flat_hash_map absl::flat_hash_set
         Threads::Threads
  PRIVATE glog::glog ${CMAKE_DL_LIBS})
if(SLUICE_WITH_CUDA)
  target_link_libraries(sluice_core PUBLIC CUDA::cudart_static)
  # Lets kernels call the hashes of core/hash.h.
  target_compile_options(sluice_core PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endif()
