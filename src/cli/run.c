/* `shunt run` becomes the program, so its pid, signals and exit status are the program's own. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/settings.h"
#include "cli/command.h"
#include "cli/config.h"
#include "cli/keeper.h"
#include "cli/preload.h"
#include "control/rules.h"

/* The shell's statuses. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

/* A child that starts in another folder must find the same file. */
static void make_absolute(const char *variable)
{
    const char *path = getenv(variable);
    char *folder = path && *path && *path != '/' ? getcwd(NULL, 0) : NULL;

    if (folder) {
        char *absolute = format("%s/%s", folder, path);
        setenv(variable, absolute, true);
        free(absolute);
        free(folder);
    }
}

static int run(int count, char **program)
{
    if (count == 0)
        fail(EXIT_USAGE, "name a program: shunt run [OPTION]... -- PROGRAM [ARGUMENT]...");

    if (!config_check_rules())
        return EXIT_USAGE;
    for (int i = 0; i < RULE_SOURCE_COUNT; i++)
        make_absolute(rule_sources[i].variable);
    make_absolute(setting_named("log-file")->variable);

    const char *obstacle = preload_obstacle(program[0]);
    if (obstacle && settings.require_fast)
        fail(EXIT_NOT_FAST, "%s %s, so it fails --require-fast", program[0], obstacle);
    if (obstacle)
        complain("%s %s, so Shunt cannot reach it and its sockets stay on the kernel", program[0],
                 obstacle);
    if (settings.report) {
        char pid[16];
        snprintf(pid, sizeof pid, "%d", getpid());
        setenv(setting_named("report")->variable, pid, true);
    }
    keeper_start();
    preload_library();

    execvp(program[0], program);
    int error = errno;
    complain("cannot run %s: %s", program[0], strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

const struct command run_command = {
    .name = "run",
    .operands = "-- PROGRAM [ARGUMENT]...",
    .summary = "Run a program, and its children, with fast sockets",
    .takes_settings = true,
    .run = run,
};
