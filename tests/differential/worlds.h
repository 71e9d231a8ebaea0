/* The driver's side: it starts the two worlds, gives ops to their actors and compares results. */
#pragma once

#include "op.h"

enum world {
    KERNEL,
    SHUNT,
    WORLDS
};

struct run {
    const char *library;
    const char *wire; /* for --wire, with which the library is the `shunt` command instead */
    bool verbose, udp;
    unsigned seed;
    uint64_t calls, woken, spare_edges;
    uint64_t bytes[2], fast_bytes[2]; /* received by TCP and by UDP */
};

extern struct run run;

/* Each world starts with actor 0. `setting` goes into the environment of Shunt's. */
void worlds_start(const char *setting);
void worlds_end(void);

void post(enum world world, const struct op *op);
struct result collect(enum world world, const struct op *op);
struct result ask(enum world world, const struct op *op);

/* Ends the run if the results differ, with the seed and the last ops. */
void compare(const struct op *op, const struct result *kernel, const struct result *shunt);
struct result both(const struct op *op);

/* Runs `count` ops that run.seed decides. */
void episode_run(unsigned count);
