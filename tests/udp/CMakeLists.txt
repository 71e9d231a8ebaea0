shunt_unit_test(datagram_log log_test.c)
