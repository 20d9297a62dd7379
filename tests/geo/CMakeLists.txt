sluice_test(geo sluice_client sluice_server)
