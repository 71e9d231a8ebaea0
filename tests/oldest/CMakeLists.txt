# The cases of the local path, on the oldest kernel that the lab has.
foreach(protocol tcp udp)
    add_test(NAME oldest.${protocol}
             COMMAND ${PROJECT_SOURCE_DIR}/lab/run --kernel 6.1 --no-rdma --timeout 3000 --
                     env TEST_SHUNT=both LD_PRELOAD=$<TARGET_FILE:libshunt>
                     $<TARGET_FILE:${protocol}_cases> --jobs 2 --timeout 300 -long_*)
    set_tests_properties(oldest.${protocol} PROPERTIES LABELS "long;outside" PROCESSORS 2 TIMEOUT 3600)
endforeach()
