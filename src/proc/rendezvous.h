/* The rendezvous thread finds peers. Its descriptor table is private, so the program's dup2(),
 * close_range(), fork() and descriptor limit never meet what it opens, and it cannot reach the
 * program's sockets. It runs jobs and watches descriptors, and no callback may block. */
#pragma once

#include "base/list.h"

struct job {
    struct link link;
    uint64_t due;
    void (*run)(struct job *job);
};

/* Any thread may post. Jobs that are due run in order, and all run once more before the thread
 * ends. Returns false if the job is already queued or there is no thread. */
bool rendezvous_post(struct job *job, uint64_t delay_ns);

/* The same, for a caller that holds leaf_lock. */
bool rendezvous_post_locked(struct job *job, uint64_t delay_ns);

/* The rest is for callbacks on the thread itself. */

struct source {
    int fd;
    void (*readable)(struct source *source); /* or closed by its peer */
};

/* Takes over `fd`, which is closed on failure. */
bool rendezvous_watch(struct source *source, int fd, void (*readable)(struct source *source));

/* Closes the descriptor unless source->fd is -1, and sets it to that. */
void rendezvous_close(struct source *source);

/* Changes whenever the thread starts anew, when all its earlier descriptors are gone. Never 0. */
extern uint32_t rendezvous_epoch;

/* For the service thread. `prepare` runs first on the new thread, and can refuse the start. */
bool rendezvous_start(bool (*prepare)(void));
void rendezvous_stop(void);
void rendezvous_after_fork(void);
