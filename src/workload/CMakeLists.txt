file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(shunt-workload ${sources})
target_link_libraries(shunt-workload PRIVATE shunt_common_preload)
install(TARGETS shunt-workload DESTINATION ${CMAKE_INSTALL_LIBDIR})
