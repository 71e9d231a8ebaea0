shunt_test_program(rdma_cases common.c failure.c refusal.c retreat.c traffic.c)
target_compile_definitions(rdma_cases PRIVATE SHUNT_PROGRAM="$<TARGET_FILE:shunt>")
add_dependencies(rdma_cases shunt shunt-keeper libshunt)
