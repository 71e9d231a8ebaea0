/* A thread that blocks on a quiet stream, and shows whether others' traffic disturbs it. */
#pragma once

#include "support/test.h"

#include <pthread.h>

struct idler {
    pthread_t thread;
    int fd, messages;
    long wakeups;
    uint64_t cpu_ns;
};

/* The thread reads so many single bytes. */
void idler_start(struct idler *idler, int fd, int messages);

/* Waits for it, and checks that it woke and worked only for its own bytes. */
void idler_finish(struct idler *idler, unsigned datagrams_beside);
