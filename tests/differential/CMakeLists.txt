shunt_test_program(differential_actor actor.c sockets.c transfer.c waits.c)
shunt_test_program(differential main.c episode.c lives.c traffic.c worlds.c)
target_compile_definitions(differential PRIVATE ACTOR="$<TARGET_FILE:differential_actor>"
                           MIRROR="${PROJECT_SOURCE_DIR}/tests/wire/mirror.sh")
add_dependencies(differential differential_actor libshunt)

add_test(NAME differential.kernel COMMAND differential --episodes 20)
add_test(NAME differential.udp COMMAND differential --udp --episodes 50 $<TARGET_FILE:libshunt>)
add_test(NAME differential.tcp COMMAND differential --episodes 60 $<TARGET_FILE:libshunt>)
# This seed closes one of two descriptors just after its removal from an epoll set.
add_test(NAME differential.dup COMMAND differential --seed 1185 --episodes 1 $<TARGET_FILE:libshunt>)
# In this one a process clears O_NONBLOCK on a socket whose log its child is reading.
add_test(NAME differential.flags
         COMMAND differential --udp --seed 3293 --episodes 1 $<TARGET_FILE:libshunt>)
add_test(NAME differential.long
         COMMAND differential --seed 1000 --episodes 1000 $<TARGET_FILE:libshunt>)
set_tests_properties(differential.long PROPERTIES LABELS long TIMEOUT 3600)
foreach(attach shared dedicated)
    add_test(NAME differential.wire.${attach}
             COMMAND ${PROJECT_SOURCE_DIR}/tests/wire/as-root.sh $<TARGET_FILE:differential> --udp
                     --wire eth0:${attach} --episodes 16 --calls 3000 $<TARGET_FILE:shunt>)
    set_tests_properties(differential.wire.${attach} PROPERTIES SKIP_RETURN_CODE 77 LABELS long)
endforeach()
