sluice_test(observe sluice_client)
