shunt_test_program(kill_cases kill.c)
shunt_test(kill kill_cases ARGS --timeout 200)
