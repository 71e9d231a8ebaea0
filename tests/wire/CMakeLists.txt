shunt_unit_test(wire_keeper keeper.c)
add_dependencies(wire_keeper shunt-keeper)
target_compile_definitions(wire_keeper PRIVATE KEEPER_PROGRAM="$<TARGET_FILE:shunt-keeper>")

shunt_unit_test(wire_packet packet.c)

include(hosts.cmake)
shunt_test_program(wire_cases udp.c unicast.c multicast.c changes.c lifetime.c links.c)
target_compile_definitions(wire_cases PRIVATE SHUNT_PROGRAM="$<TARGET_FILE:shunt>")
set(on_veth -vlans_* -bond_*)
wire_test(wire wire_cases kernel shared ARGS ${on_veth})
wire_test(wire wire_cases server shared ARGS ${on_veth})
wire_test(wire wire_cases both dedicated ARGS ${on_veth} ENV HOST_LINK=queues)
wire_test(wire wire_cases both shared ARGS sizes* group_* falling_* refused* output_* mtu_* hundred_*)
wire_test(wire wire_cases server dedicated ARGS sizes* checksums segmented_* many_* reader_*)
wire_test(wire.tun wire_cases both shared ARGS sizes* group_sizes* refused* ENV HOST_LINK=tun)
foreach(attach shared dedicated)
    wire_test(wire.kills wire_cases both ${attach} ARGS --timeout 500 *er_is_killed
              ENV TEST_KILLS=200 LABELS long)
endforeach()

shunt_test_program(wire_rules udp.c rules.c)
wire_test(wire.rules wire_rules both shared ENV SHUNT_RULES=${CMAKE_CURRENT_SOURCE_DIR}/rules.conf)

add_test(NAME wire.start COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/as-root.sh
                                 ${CMAKE_CURRENT_SOURCE_DIR}/start.sh ${PROJECT_BINARY_DIR})
set_tests_properties(wire.start PROPERTIES SKIP_RETURN_CODE 77 LABELS outside TIMEOUT 300)

# It also shows that an older verifier accepts what the compiler made of the BPF programs.
add_test(NAME wire.vlan-and-bond
         COMMAND ${PROJECT_SOURCE_DIR}/lab/run --kernel 6.12 --no-rdma --timeout 400 --
                 ${CMAKE_CURRENT_SOURCE_DIR}/in-lab.sh $<TARGET_FILE:shunt> $<TARGET_FILE:wire_cases>)
set_tests_properties(wire.vlan-and-bond PROPERTIES SKIP_RETURN_CODE 77 LABELS outside)
