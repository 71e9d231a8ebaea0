file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(shunt-keeper ${sources})
target_link_libraries(shunt-keeper PRIVATE shunt_common)
install(TARGETS shunt-keeper DESTINATION ${CMAKE_INSTALL_LIBDIR})
