sluice_library(cluster PUBLIC sluice_core sluice_proto)
