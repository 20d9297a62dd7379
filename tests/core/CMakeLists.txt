sluice_test(core sluice_core)
