# wire_test(NAME TARGET MODE ATTACH [ARGS word...] [ENV NAME=value...] [LABELS label...])
#
# Runs each TEST_ENDS case on two hosts of its own: the client on 10.7.0.1 and the server on
# 10.7.0.2. MODE is one of shunt_test's, and ATTACH is shared or dedicated.
function(wire_test name target mode attach)
    cmake_parse_arguments(PARSE_ARGV 4 arg "" "" "ARGS;ENV;LABELS")
    set(environment TEST_PATH=wire TEST_ADDRESS=10.7.0.2 TEST_ATTACH=${attach} ${arg_ENV})
    set(number 1)
    foreach(side client server)
        set(launcher "${PROJECT_SOURCE_DIR}/tests/wire/host.sh ${number}")
        if(mode STREQUAL both OR mode STREQUAL side)
            string(APPEND launcher " $<TARGET_FILE:shunt> run --wire eth0:${attach} --")
        endif()
        string(TOUPPER ${side} variable)
        list(APPEND environment "TEST_${variable}=${launcher}")
        math(EXPR number "${number} + 1")
    endforeach()
    add_dependencies(${target} shunt shunt-keeper)
    if(NOT mode STREQUAL kernel)
        add_dependencies(${target} libshunt)
        list(APPEND environment TEST_SHUNT=${mode})
        string(APPEND name .${attach})
    endif()
    add_test(NAME ${name}.${mode} COMMAND ${PROJECT_SOURCE_DIR}/tests/wire/as-root.sh
                                          $<TARGET_FILE:${target}> ${arg_ARGS})
    set_tests_properties(${name}.${mode} PROPERTIES ENVIRONMENT "${environment}"
                         LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()
