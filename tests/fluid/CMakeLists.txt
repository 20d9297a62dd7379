sluice_test(fluid sluice_client sluice_server)
