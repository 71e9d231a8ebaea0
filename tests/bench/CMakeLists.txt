add_test(NAME bench COMMAND /usr/bin/python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/bench.py
                            ${PROJECT_BINARY_DIR})
set_tests_properties(bench PROPERTIES LABELS outside TIMEOUT 300)
