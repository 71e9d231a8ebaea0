/* Descriptors that the library must keep in the program's table, because the program's threads send
 * or sleep on them. They lie high up, close on exec and in a fork child, and the hooks treat their
 * numbers as unused. */
#pragma once

#include "base/list.h"

/* Load `fd` for each use: it changes when the program claims the number. */
struct hidden {
    struct link link;
    int fd;
    void (*forked)(void); /* optional; runs in a fork child, after those without one are closed */
};

/* Takes over `fd`, which is closed on failure. */
bool hidden_keep(struct hidden *hidden, int fd);

/* Does nothing to one that is zeroed or closed. */
void hidden_close(struct hidden *hidden);

/* Returns the descriptor, which is now the caller's to close, or -1. */
int hidden_release(struct hidden *hidden);

static inline int hidden_fd(const struct hidden *hidden)
{
    return load_relaxed(&hidden->fd);
}

/* For the hooks. */

/* The lowest hidden descriptor from `first` on, or -1. */
int hidden_from(unsigned first);

static inline bool hidden_is(int fd)
{
    extern int hidden_lowest;
    return unlikely(fd >= load_relaxed(&hidden_lowest)) && hidden_from((unsigned)fd) == fd;
}

/* The program is about to dup2() onto `fd`. */
void hidden_make_way(int fd);

void hidden_after_fork(void);
