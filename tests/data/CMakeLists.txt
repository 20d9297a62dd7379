sluice_test(data sluice_trainer_data ZLIB::ZLIB)
