shunt_unit_test(datagram_log log_test.c)

shunt_test_program(udp_cases udp.c batches.c unicast.c multicast.c reports.c processes.c waits.c kill.c)
shunt_test(udp udp_cases)
