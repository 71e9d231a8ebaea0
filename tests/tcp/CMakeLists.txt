add_executable(tcp_echo peer/echo.c)
add_executable(tcp_echo_static peer/echo.c)
target_link_options(tcp_echo_static PRIVATE -static)
shunt_test_program(tcp_inline peer/inline.c)
add_library(tcp_early SHARED peer/early.c)
target_link_libraries(tcp_early PRIVATE test_support)

file(GLOB cases CONFIGURE_DEPENDS *.c)
shunt_test_program(tcp_cases ${cases})
target_link_libraries(tcp_cases PRIVATE tcp_early)
add_dependencies(tcp_cases tcp_echo tcp_echo_static tcp_inline)
target_compile_definitions(tcp_cases PRIVATE ECHO_PROGRAM="$<TARGET_FILE:tcp_echo>"
                           ECHO_STATIC_PROGRAM="$<TARGET_FILE:tcp_echo_static>"
                           INLINE_PROGRAM="$<TARGET_FILE:tcp_inline>")

shunt_test(tcp tcp_cases MODES kernel both client server ARGS --jobs 8 -long_*)
shunt_test(tcp_guarded tcp_cases MODES both ENV TEST_GUARDED=1
           ARGS --jobs 8 stream_* close_* exit_* epoll_* signal_* -stream_survives)
shunt_test(tcp_jemalloc tcp_cases MODES both ARGS startup_* stream_arrives_* threads_keep_*
           ENV LD_PRELOAD=libjemalloc.so.2:$<TARGET_FILE:libshunt> LABELS outside)
shunt_test(tcp_long tcp_cases ARGS --timeout 500 long_* LABELS long)
