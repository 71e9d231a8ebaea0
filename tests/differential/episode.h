/* Chooses the ops. It tracks only who holds which end of which connection, and enough to keep every
 * ordinary send within the buffers, where the kernel's result does not depend on timing. */
#pragma once

#include <sys/socket.h>

#include "worlds.h"

enum {
    ENDS = 1024,
    UNREAD_MOST = 200000,
    FDS_USED = 24,
    LONG_MS = 60000
};

/* Each episode has a few of these, since many of them send a connection back to the kernel. */
enum feature {
    ALWAYS,
    ENDINGS,
    DUPS,
    FORKS,
    EXECS,
    PASSING,
    THREADS,
    EDGES,
    ONESHOTS,
    SHARED_SETS,
    UNSEEN,
    OPTIONS,
    FLOODS,
    PAUSES,
    FEATURES,
};

/* Ends 2n and 2n + 1 are peers. */
struct end {
    enum kind {
        UNIX,
        TCP,
        UDP
    } kind;
    bool shut;
    bool bereaved; /* a process that had its peer was killed */
    long unread;   /* bytes; of UDP, a bound on the datagrams */
    uint64_t fast_bytes;
};

enum {
    NOTHING = 0,
    EPOLL_SET,
    FIRST_END
};

struct episode {
    unsigned random, features, end_count, key;
    bool alive[ACTORS];
    int holds[ACTORS][FDS]; /* NOTHING, EPOLL_SET or an index into `ends` */
    struct end ends[ENDS];
};

extern struct episode episode;

#define ONE_OF(...) ((const int[]){__VA_ARGS__}[below(COUNT_OF(((const int[]){__VA_ARGS__})))])

unsigned below(unsigned limit);
bool has(enum feature feature);
struct op new_op(enum call call, int actor, int fd);
int any_actor(bool alive);
/* The actor's descriptors that hold something from `low` to `high`, as bits. */
uint64_t holding(int actor, int low, int high);
uint64_t sockets_of(int actor);
int any_of(uint64_t fds);
bool has_room(int actor);
struct end *end_at(int actor, int fd);
struct end *peer_at(int actor, int fd);
bool has_ended(int actor, int fd);
/* Finds another actor's descriptor for the peer of this socket. */
bool find_peer(int actor, int fd, struct op *op);
/* Known differences: unread datagrams are not always handed on in their order, and a killed
 * sender's not at all. */
bool may_hand_over(int actor, int fd);

/* The steps, each of a few ops on or near one socket. These are in traffic.c. */
void step_send(int actor, int fd);
void step_receive(int actor, int fd);
void step_poll(int actor, int fd);
void step_epoll_wait(int actor, int fd);
void step_epoll_ctl(int actor, int fd);
void step_query(int actor, int fd);
void step_option(int actor, int fd);
void step_promote(int actor, int fd);
void step_flood(int actor, int fd);
void step_pause(int actor, int fd);

/* These are in lives.c. */
void step_close(int actor, int fd);
void step_connect(int actor, int fd);
void step_shutdown(int actor, int fd);
void step_tidy(int actor, int fd);
void step_dup(int actor, int fd);
void step_pass(int actor, int fd);
void step_exit(int actor, int fd);
void step_fork(int actor, int fd);
void step_exec(int actor, int fd);
