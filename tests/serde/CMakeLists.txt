sluice_test(serde sluice_serde sluice_files sluice_proto)
