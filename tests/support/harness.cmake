# The harness: see test.h. A program that has its own main() may still use the helpers.
file(GLOB support CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)

# shunt_test_program(TARGET SOURCE...) is a program that can run under the library.
function(shunt_test_program target)
    add_executable(${target} ${ARGN})
    target_link_libraries(${target} PRIVATE test_support shunt_common_preload)
endfunction()

# shunt_unit_test(NAME SOURCE...) is a program and its test. It never runs under the library, so the
# sanitized build gives it AddressSanitizer.
function(shunt_unit_test name)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE test_support shunt_common)
    add_test(NAME ${name} COMMAND ${name})
endfunction()

# shunt_test(NAME TARGET [MODES mode...] [ARGS word...] [ENV NAME=value...] [LABELS label...])
#
# Adds the test NAME.MODE for each mode, by default kernel and both:
#   kernel          without Shunt: the oracle
#   both            every process under Shunt
#   client, server  the cases with two ends, with only that end under Shunt
function(shunt_test name target)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "MODES;ARGS;ENV;LABELS")
    if(NOT arg_MODES)
        set(arg_MODES kernel both)
    endif()
    foreach(mode ${arg_MODES})
        set(environment ${arg_ENV})
        if(NOT mode STREQUAL kernel)
            add_dependencies(${target} libshunt)
            list(PREPEND environment TEST_SHUNT=${mode} LD_PRELOAD=$<TARGET_FILE:libshunt>)
        endif()
        add_test(NAME ${name}.${mode} COMMAND ${target} ${arg_ARGS})
        set_tests_properties(${name}.${mode} PROPERTIES ENVIRONMENT "${environment}"
                             LABELS "${arg_LABELS}" SKIP_RETURN_CODE 77 TIMEOUT 600)
    endforeach()
endfunction()
