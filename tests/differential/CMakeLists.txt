shunt_test_program(differential_actor actor.c sockets.c transfer.c waits.c)
shunt_test_program(differential main.c episode.c lives.c traffic.c worlds.c)
target_compile_definitions(differential PRIVATE ACTOR="$<TARGET_FILE:differential_actor>")
add_dependencies(differential differential_actor libshunt)

add_test(NAME differential.kernel COMMAND differential --episodes 20)
add_test(NAME differential.udp COMMAND differential --udp --episodes 50 $<TARGET_FILE:libshunt>)
add_test(NAME differential.tcp COMMAND differential --episodes 60 $<TARGET_FILE:libshunt>)
add_test(NAME differential.long
         COMMAND differential --seed 1000 --episodes 1000 $<TARGET_FILE:libshunt>)
set_tests_properties(differential.long PROPERTIES LABELS long TIMEOUT 3600)
