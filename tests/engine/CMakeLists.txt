sluice_test(engine sluice_engine)
