shunt_unit_test(cli.rules rules.c)
shunt_unit_test(cli.stats_walk stats_walk.c)
shunt_test_program(cli_sdp sdp.c)
shunt_test(cli.sdp cli_sdp MODES both)

# The sanitized command is tried too, except where the time goes to other people's programs.
foreach(suite running watching installing)
    add_test(NAME cli.${suite} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${suite}.py ${PROJECT_BINARY_DIR})
    set_tests_properties(cli.${suite} PROPERTIES TIMEOUT 600)
endforeach()
set_tests_properties(cli.installing PROPERTIES LABELS outside)
