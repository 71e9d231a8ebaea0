file(GLOB cases CONFIGURE_DEPENDS *.c)
shunt_test_program(tcp_cases ${cases})
shunt_test(tcp tcp_cases MODES kernel)
