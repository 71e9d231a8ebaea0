pkg_check_modules(KEEPER REQUIRED IMPORTED_TARGET libbpf libmd libmnl)
find_program(BPF_COMPILER NAMES clang-22 clang REQUIRED)

set(bpf_source ${PROJECT_SOURCE_DIR}/src/path/wire/bpf/wire.c)
set(bpf_object ${CMAKE_CURRENT_BINARY_DIR}/wire.bpf.o)
add_custom_command(
    OUTPUT ${bpf_object}
    COMMAND ${BPF_COMPILER} -target bpf -mcpu=v3 -std=gnu23 -ffreestanding -O2 -g -Wall -Werror
            -ffile-prefix-map=${PROJECT_SOURCE_DIR}/= -fdebug-compilation-dir=.
            -I${PROJECT_SOURCE_DIR}/src -idirafter /usr/include/${CMAKE_LIBRARY_ARCHITECTURE}
            -c ${bpf_source} -o ${bpf_object}
    DEPENDS ${bpf_source} ${PROJECT_SOURCE_DIR}/src/path/wire/shared.h)
set_source_files_properties(wire_programs.c PROPERTIES OBJECT_DEPENDS ${bpf_object}
                            COMPILE_DEFINITIONS BPF_OBJECT="${bpf_object}")

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(shunt-keeper ${sources})
target_link_libraries(shunt-keeper PRIVATE shunt_common PkgConfig::KEEPER)
install(TARGETS shunt-keeper DESTINATION ${CMAKE_INSTALL_LIBDIR})
