sluice_test(fake_gpu sluice_collective sluice_backends sluice_server sluice_client)
# fake_gpus.cc defines the CUDA runtime's functions, and comes before the real ones on the link
# line. It also answers for the driver and NCCL, which Sluice looks up by name.
set_target_properties(fake_gpu_test PROPERTIES ENABLE_EXPORTS ON)
if(SLUICE_NCCL_INCLUDE_DIR)
  target_link_options(fake_gpu_test PRIVATE LINKER:--allow-multiple-definition LINKER:--wrap=dlopen)
endif()
