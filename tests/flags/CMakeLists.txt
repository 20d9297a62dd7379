sluice_test(flags sluice_flags)
