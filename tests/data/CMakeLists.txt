if(NOT TARGET sluice_trainer_data)
  add_subdirectory(${PROJECT_SOURCE_DIR}/cmd/trainer/data trainer_data)
endif()
sluice_test(data sluice_trainer_data)
