/* What /proc says of a process and its sockets. */
#pragma once

#include <stdio.h>

#include "cli/watch/survey.h"

FILE *proc_open(pid_t pid, const char *name);

/* The last number on a line of /proc/PID/status, or -1. */
long proc_status(pid_t pid, const char *label);

struct proc_entry {
    pid_t pid, parent;
    uint64_t started;
    char name[64]; /* the kernel's, which is cut at 15 bytes */
};

/* Every process, by pid, in a new array. */
size_t proc_list(struct proc_entry **entries);

bool proc_is_named(const struct proc_entry *entry, const char *name);

/* Adds addresses, states and queues to the survey's sockets, which keep the library's addresses
 * where the kernel does not show them. */
void kernel_describe(struct survey *survey);
