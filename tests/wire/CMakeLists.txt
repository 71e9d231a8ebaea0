shunt_unit_test(wire_keeper keeper.c)
add_dependencies(wire_keeper shunt-keeper)
target_compile_definitions(wire_keeper PRIVATE KEEPER_PROGRAM="$<TARGET_FILE:shunt-keeper>")
