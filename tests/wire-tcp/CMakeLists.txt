include(../wire/hosts.cmake)

shunt_test_program(wire_relay relay.c)
shunt_test_program(wire_tcp_cases hosts.c faults.c changes.c endings.c)
add_dependencies(wire_tcp_cases wire_relay)
target_compile_definitions(wire_tcp_cases PRIVATE RELAY_PROGRAM="$<TARGET_FILE:wire_relay>"
                           SHUNT_PROGRAM="$<TARGET_FILE:shunt>")

# With one end under Shunt, each case runs against the Linux stack in both directions.
set(core stacks_change*/ipv? a_kill_* full_buffers_* a_privileged_*)
wire_test(wire_tcp wire_tcp_cases client shared ARGS --jobs 16 -long_*)
wire_test(wire_tcp wire_tcp_cases both shared ARGS --jobs 8 ${core} bytes_survive/*)
wire_test(wire_tcp wire_tcp_cases both dedicated ARGS ${core})
wire_test(wire_tcp_tun wire_tcp_cases both shared ARGS stacks_change*/ipv4 a_kill_*
          ENV HOST_LINK=tun)
foreach(mode kernel server both)
    wire_test(wire_tcp_all wire_tcp_cases ${mode} shared ARGS --jobs 4 --timeout 300 LABELS long)
endforeach()

# The cases of every path, on this one.
wire_test(wire_tcp_endings tcp_cases both shared ARGS --jobs 8 close_* exit_delivers_a_full*
          stream_survives/fork* stream_survives/exec_cat* stream_survives/*pass*)
foreach(mode client both)
    wire_test(wire_tcp_streams tcp_cases ${mode} shared ARGS --jobs 8 stream_* close_* exit_*
              LABELS long)
endforeach()

function(detour_test name label)
    add_test(NAME wire_tcp_${name}
             COMMAND ${PROJECT_SOURCE_DIR}/tests/wire/as-root.sh
                     ${CMAKE_CURRENT_SOURCE_DIR}/detour.sh $<TARGET_FILE:shunt> ${ARGN})
    set_tests_properties(wire_tcp_${name} PROPERTIES LABELS "${label}" SKIP_RETURN_CODE 77
                         TIMEOUT 600)
endfunction()

detour_test(waits "" $<TARGET_FILE:tcp_cases> --jobs 4 epoll_* poll_mixes* select_* empty_*)
detour_test(signals long $<TARGET_FILE:tcp_cases> signal_*)
detour_test(kill long $<TARGET_FILE:kill_cases> --jobs 2 --timeout 200)
detour_test(differential long env -u LD_PRELOAD $<TARGET_FILE:differential> --episodes 40
            $<TARGET_FILE:libshunt>)

foreach(scene redis nginx iperf tools)
    add_test(NAME wire_tcp_${scene}
             COMMAND ${PROJECT_SOURCE_DIR}/tests/wire/as-root.sh
                     ${CMAKE_CURRENT_SOURCE_DIR}/programs.py ${scene} ${PROJECT_BINARY_DIR})
    set_tests_properties(wire_tcp_${scene} PROPERTIES LABELS outside SKIP_RETURN_CODE 77 TIMEOUT 600)
endforeach()
