/* A reading of the processes that run under Shunt. What this user may not debug is not in it. */
#pragma once

#include <sys/types.h>

#include "cli/array.h"
#include "control/stats_walk.h"

#define HISTORY_LENGTH 32

/* Every enum in it has been checked, and every text ends and is UTF-8. */
struct socket_reading {
    struct stats_socket stats;
    uint64_t inode;
    uint32_t unread, unsent; /* in the kernel */
    uint8_t state;           /* TCP_ESTABLISHED and so on */
    bool ipv6;
    size_t first_group, group_count; /* in the process's `groups` */
    float history[HISTORY_LENGTH];   /* messages a second, newest last: see survey_changes() */
};

struct process_reading {
    pid_t pid;
    uint64_t started; /* with the pid, names it for good */
    uint64_t network; /* the namespace */
    char name[64];
    struct stats_process stats;
    uint64_t private_bytes;
    struct stats_direction sent, received; /* over all its sockets, closed ones too */
    uint64_t drops;

    struct socket_reading *sockets; /* by descriptor */
    struct stats_thread *threads;   /* by id */
    struct in6_addr *groups;
    size_t socket_count, thread_count, group_count;
};

struct survey {
    uint64_t time;
    double seconds;                    /* since the earlier survey, if the counters are changes */
    struct process_reading *processes; /* by pid */
    size_t count;
    const char *trouble; /* why a chosen process is missing; completes "PID ..." */
    bool partial;        /* some of the chosen are missing for that reason */
};

#define each_process(process, survey)                           \
    for (struct process_reading *process = (survey)->processes; \
         process && process < (survey)->processes + (survey)->count; process++)
#define each_socket(socket, process)                         \
    for (struct socket_reading *socket = (process)->sockets; \
         socket && socket < (process)->sockets + (process)->socket_count; socket++)
#define each_thread(thread, process)                       \
    for (struct stats_thread *thread = (process)->threads; \
         thread && thread < (process)->threads + (process)->thread_count; thread++)

/* `choice` is a pid or a program's name, and takes in descendants; NULL chooses all. */
struct survey survey_take(const char *choice, enum stats_request request);

/* The same for a command's first survey: ends it with the cause if the choice finds nothing. */
struct survey survey_begin(const char *choice, enum stats_request request);

/* The one operand that a command may have, or NULL. */
const char *survey_choice(int count, char **operands);

/* A copy of `now` whose counters are their growth since `before`. Both get the newer history. */
struct survey survey_changes(const struct survey *before, struct survey *now);

void survey_free(struct survey *survey);
