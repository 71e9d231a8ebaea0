include(../wire/hosts.cmake)

shunt_test_program(wire_relay relay.c)
shunt_test_program(wire_tcp_cases hosts.c faults.c changes.c)
add_dependencies(wire_tcp_cases wire_relay)
target_compile_definitions(wire_tcp_cases PRIVATE RELAY_PROGRAM="$<TARGET_FILE:wire_relay>"
                           SHUNT_PROGRAM="$<TARGET_FILE:shunt>")

# With one end under Shunt, each case runs against the Linux stack in both directions.
wire_test(wire_tcp wire_tcp_cases client shared ARGS --jobs 16 -long_*)
wire_test(wire_tcp wire_tcp_cases both shared ARGS --jobs 16 -long_*)
