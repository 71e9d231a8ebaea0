shunt_unit_test(wire_keeper keeper.c)
add_dependencies(wire_keeper shunt-keeper)
target_compile_definitions(wire_keeper PRIVATE KEEPER_PROGRAM="$<TARGET_FILE:shunt-keeper>")

shunt_unit_test(wire_packet packet.c)

include(hosts.cmake)
shunt_test_program(wire_cases udp.c unicast.c multicast.c changes.c lifetime.c)
wire_test(wire wire_cases kernel shared)
