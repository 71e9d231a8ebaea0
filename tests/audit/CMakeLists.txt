pkg_check_modules(CAPSTONE REQUIRED IMPORTED_TARGET capstone)

set(proc ${PROJECT_SOURCE_DIR}/src/proc)
shunt_unit_test(audit_decode decode.c ${proc}/audit_code.c ${proc}/audit_x86_64.c
                ${proc}/audit_aarch64.c)
target_link_libraries(audit_decode PRIVATE PkgConfig::CAPSTONE)
