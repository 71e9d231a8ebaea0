shunt_unit_test(engine sim.c transfer.c rules.c fuzz.c)
