sluice_library(cluster PUBLIC sluice_core PRIVATE sluice_proto)
