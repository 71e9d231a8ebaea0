add_test(NAME build.links-to-libc-alone
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/links.sh $<TARGET_FILE:libshunt>)
add_test(NAME build.layer-rule
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/layers.sh ${PROJECT_SOURCE_DIR}/scripts/check-layers.py)
