shunt_test_program(rdma_cases common.c failure.c refusal.c retreat.c sdp.c traffic.c)
target_compile_definitions(rdma_cases PRIVATE SHUNT_PROGRAM="$<TARGET_FILE:shunt>")
add_dependencies(rdma_cases shunt shunt-keeper libshunt)

# rdma_suite(SUITE SECONDS LABELS [LAB_OPTION...]) runs one of guest.sh's suites.
function(rdma_suite suite seconds labels)
    add_test(NAME rdma.${suite}
             COMMAND ${PROJECT_SOURCE_DIR}/lab/run --timeout ${seconds} ${ARGN} --
                     ${CMAKE_CURRENT_SOURCE_DIR}/guest.sh ${PROJECT_BINARY_DIR} ${suite})
    set_tests_properties(rdma.${suite} PROPERTIES LABELS "outside;${labels}" PROCESSORS 2 TIMEOUT 3600)
endfunction()

rdma_suite(short 400 "")
rdma_suite(guests 600 long --guests 2)
rdma_suite(doctor 300 long)
rdma_suite(programs 1500 long)
rdma_suite(kill 1500 long)
rdma_suite(differential 3000 long)
rdma_suite(tcp 3000 long)
