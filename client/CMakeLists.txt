sluice_library(client FOLDERS . call recovery store training
  PUBLIC sluice_core sluice_cluster PRIVATE sluice_transport sluice_params)
