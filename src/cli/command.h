/* The commands of `shunt`. Each is a struct command in a file of its own, listed in main.c. */
#pragma once

#include "base/base.h"
#include "cli/print.h"

#define EXIT_USAGE 2

struct flag {
    const char *name;
    int key;              /* a letter is also the short form; a flag without one uses 1 to 31 */
    const char *argument; /* NULL for a switch */
    const char *help;
};

struct command {
    const char *name, *operands, *summary;
    const struct flag *flags; /* NULL, or ends with a row that has no name */
    bool takes_settings;      /* has a flag for each setting, and puts them in the environment */
    void (*take_flag)(int key, const char *value);
    int (*run)(int count, char **operands);
};

extern const struct command stat_command, top_command, metrics_command, off_command, on_command;
extern const struct command doctor_command;
extern const struct command run_command, bench_command, config_command;

/* Handles the flags, --help too, and returns the place of the first operand. */
int command_read_flags(const struct command *command, int argc, char **argv);

[[noreturn]] void refuse_flag(const char *name, const char *value, const char *valid);

/* The value of --interval, in nanoseconds. */
uint64_t interval_flag(const char *value);

/* Whether a setting's value came from a flag. */
bool command_has_flag_for(const char *setting);
