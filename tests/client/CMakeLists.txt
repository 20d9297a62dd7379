sluice_test(client sluice_client sluice_server)
add_dependencies(client_test pserver)
