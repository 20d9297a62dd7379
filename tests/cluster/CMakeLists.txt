sluice_test(cluster sluice_cluster)
