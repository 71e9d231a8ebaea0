# What `make install` puts in place. The keeper and the workload install themselves.
set(top ${PROJECT_SOURCE_DIR})

install(TARGETS shunt libshunt)
install(FILES ${top}/include/shunt.h TYPE INCLUDE)
install(FILES ${top}/README.md ${top}/CHANGELOG.md ${top}/LICENSE TYPE DOC)
install(DIRECTORY ${top}/docs ${top}/examples TYPE DOC)
install(FILES shunt.bash RENAME shunt DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES _shunt DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)
install(FILES ${top}/man/shunt.3 DESTINATION ${CMAKE_INSTALL_MANDIR}/man3)

# The page is made by running the program.
if(NOT CMAKE_CROSSCOMPILING)
    set(page ${PROJECT_BINARY_DIR}/shunt.1)
    add_custom_command(OUTPUT ${page}
        COMMAND ${top}/man/make-page.sh $<TARGET_FILE:shunt> ${top}/man/shunt.1.in ${page}
        DEPENDS shunt ${top}/man/make-page.sh ${top}/man/shunt.1.in)
    add_custom_target(man_page ALL DEPENDS ${page})
    install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()
