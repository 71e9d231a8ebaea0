# `make bench` and the tests run these two.
foreach(program publish subscribe)
    add_executable(feed-${program} ${program}.c)
    set_target_properties(feed-${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
