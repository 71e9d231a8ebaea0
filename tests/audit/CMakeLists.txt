pkg_check_modules(CAPSTONE REQUIRED IMPORTED_TARGET capstone)

set(proc ${PROJECT_SOURCE_DIR}/src/proc)
shunt_unit_test(audit_decode decode.c ${proc}/audit_code.c ${proc}/audit_x86_64.c
                ${proc}/audit_aarch64.c)
target_link_libraries(audit_decode PRIVATE PkgConfig::CAPSTONE)

shunt_test_program(audit_verdict verdict.c)
set_target_properties(audit_verdict PROPERTIES BUILD_RPATH $ORIGIN)
shunt_test(audit audit_verdict)

add_library(audit_caller MODULE caller.c)
add_dependencies(audit_verdict audit_caller)
foreach(call read write close futex)
    add_library(audit_${call} MODULE plugin.c)
    target_compile_definitions(audit_${call} PRIVATE NUMBER=SYS_${call})
    add_dependencies(audit_verdict audit_${call})
endforeach()
