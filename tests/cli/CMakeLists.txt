shunt_unit_test(cli.rules rules.c)
shunt_unit_test(cli.stats_walk stats_walk.c)
shunt_test_program(cli_sdp sdp.c)
shunt_test(cli.sdp cli_sdp MODES both)
