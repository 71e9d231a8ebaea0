shunt_unit_test(cli.rules rules.c)
shunt_unit_test(cli.stats_walk stats_walk.c)
