set(script ${CMAKE_CURRENT_SOURCE_DIR}/programs.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
file(STRINGS ${script} scenes REGEX "^def scene_")
list(TRANSFORM scenes REPLACE "^def scene_([a-z_]+).*" "\\1")

execute_process(COMMAND node -p process.versions.node OUTPUT_VARIABLE node_version)
if(NOT node_version VERSION_GREATER_EQUAL 26)
    message(FATAL_ERROR "The tests need Node.js 26 or later, as `node` on PATH.")
endif()

# Each scene checks its own output, so its run on the kernel only tests the scene.
foreach(scene ${scenes})
    add_test(NAME programs.${scene} COMMAND ${script} ${scene} ${PROJECT_BINARY_DIR})
    add_test(NAME programs.${scene}.kernel COMMAND ${script} ${scene})
    set_tests_properties(programs.${scene} PROPERTIES LABELS outside TIMEOUT 600)
    set_tests_properties(programs.${scene}.kernel PROPERTIES LABELS "outside;long" TIMEOUT 600)
endforeach()

add_test(NAME programs.cpython COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cpython.py ${PROJECT_BINARY_DIR})
set_tests_properties(programs.cpython PROPERTIES LABELS outside TIMEOUT 600)
