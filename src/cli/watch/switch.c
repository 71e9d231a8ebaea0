/* `shunt off` and `shunt on`. The process does the work; `off` waits until it is done. */
#include <stdio.h>

#include "base/sys.h"
#include "cli/command.h"
#include "cli/watch/survey.h"
#include "shunt.h"

#define PATIENCE (5 * SECOND)

static size_t count_fast(const struct process_reading *process)
{
    size_t count = 0;

    each_socket (socket, process)
        count += socket->stats.path != SHUNT_PATH_KERNEL;
    return count;
}

static bool any_fast(const struct survey *survey)
{
    each_process (process, survey)
        if (count_fast(process))
            return true;
    return false;
}

static int turn(int count, char **operands, enum stats_request request)
{
    const char *choice = survey_choice(count, operands);

    if (!choice)
        fail(EXIT_USAGE, "name a process, by its pid or its program's name");
    struct survey survey = survey_begin(choice, request);
    uint64_t deadline = survey.time + PATIENCE;

    /* At least twice, for a worker that was forked during the first survey. */
    for (bool again = true; again;
         again = request == STATS_OFF && any_fast(&survey) && survey.time < deadline) {
        sys_sleep(20 * MILLISECOND);
        survey_free(&survey);
        survey = survey_take(choice, request);
    }

    int status = survey.partial ? EXIT_FAILURE : EXIT_SUCCESS;
    each_process (process, &survey) {
        size_t fast = count_fast(process);
        print_safely("%s (pid %d): ", process->name, process->pid);
        if (request == STATS_ON) {
            puts("on; its sockets are promoted as they turn hot");
        } else if (!fast) {
            puts("off; all its sockets are on the kernel");
        } else {
            printf("off, but %zu of its sockets will retreat only once it or its peer goes on\n",
                   fast);
            status = EXIT_FAILURE;
        }
    }
    survey_free(&survey);
    return status;
}

static int off_main(int count, char **operands)
{
    return turn(count, operands, STATS_OFF);
}

static int on_main(int count, char **operands)
{
    return turn(count, operands, STATS_ON);
}

const struct command off_command = {
    .name = "off",
    .operands = "PID|NAME",
    .summary = "Move a running program's traffic to the kernel, losing nothing",
    .run = off_main,
};

const struct command on_command = {
    .name = "on",
    .operands = "PID|NAME",
    .summary = "Let that program's sockets be promoted again",
    .run = on_main,
};
