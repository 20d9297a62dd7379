sluice_library(client FOLDERS . call recovery store tables training
  PUBLIC sluice_core sluice_cluster PRIVATE sluice_transport sluice_params sluice_files)
