pkg_check_modules(CLI REQUIRED IMPORTED_TARGET jansson ncursesw)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(shunt ${sources})
target_link_libraries(shunt PRIVATE shunt_common PkgConfig::CLI)

# Relative, so that an installed tree works wherever it is moved.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(shunt PRIVATE SHUNT_BIN_TO_LIB="${bin_to_lib}")
