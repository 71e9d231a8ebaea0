/* An epoll set. Every socket stays in the real set, under the program's own data. Beside it we keep
 * a watch for each socket; while the socket is promoted the watch is plugged, and listens to its
 * bells. set.c has the set's life and epoll_ctl(), watch.c the plugging, round.c the events, and
 * epoll.c the wait. */
#pragma once

#include "base/list.h"
#include "wait/entries.h"
#include "wait/poll.h"
#include "wait/spin.h"
#include "wait/wait.h"

struct watch {
    struct watcher watcher;
    struct set *set;
    struct sock *sock;
    uint32_t serial; /* the socket's */
    uint64_t data;

    /* What the program has asked for, and what the real set has. They differ only while it is
     * plugged, when epoll_ctl() makes no system call that it can do without. */
    struct interest {
        uint32_t events;
        bool present;
        bool fired; /* EPOLLONESHOT has */
    } wanted, real;

    bool plugged;
    bool ringing; /* its bells are in the set's taps */
    bool polled;  /* it stays on the list to check, having no bell or being too busy to need one */
    bool armed;   /* the socket is, for the sleeping set */
    bool kept;    /* a UDP socket is armed while unsure, since no write-back would follow */
    bool indexed; /* by its data, so that the kernel's events for it can be told */
    struct watch *next_with_hash;
    struct link member, to_check, lacking;

    struct edges reported; /* when an edge-triggered watch last was */
    uint32_t round, slot;  /* its last event's place */
    uint32_t changed_in;   /* the set's round at the last epoll_ctl() */
    uint32_t reported_at, streak;
    void *pool_link;
};

/* One word of bells, and the watch behind each of the set's bits in it. */
struct tap {
    struct bell *bell;
    uint64_t mask;
    struct tap_watches *watches;
};

struct tap_watches {
    struct watch *of[64];
};

struct set {
    struct file file;
    int fd;
    uint32_t generation;
    bool inherited;
    bool opaque; /* others can wait on it unseen, so its sockets stay on the kernel */

    /* Under `lock`. */
    struct list members;
    struct list to_check; /* plugged, and possibly ready */
    struct list lacking;  /* the real set would miss events that the program wants */
    struct tap *taps;
    size_t tap_count, tap_room;
    struct watch **index;
    size_t indexed, index_size;
    uint32_t plugged;
    uint32_t sleepers;
    bool asleep; /* the bells say so */
    bool paths_first;
    uint32_t round, reports;
    uint32_t unindexed_in; /* the round in which a watch last was */
    struct asking asking;

    /* These outlive the set. */
    struct biased lock;
    uint32_t serial;
    struct entries entries;
    struct list spent; /* see spent.h; a fork child keeps it */
    void *pool_link;
};

/* Sets that poll() and select() have to look out for. */
extern uint32_t set_count;

static inline struct set *set_of(struct file *file)
{
    return container_of(file, struct set, file);
}

static inline struct watch *watch_of(struct watcher *watcher)
{
    return container_of(watcher, struct watch, watcher);
}

/* The set, ready for use by this process, or NULL if it is unknown or opaque. The caller holds no
 * lock. */
struct set *set_use(int fd);

static ALWAYS_INLINE void set_lock(struct set *set)
{
    biased_take(&set->lock, HOLD_SET);
}

static ALWAYS_INLINE void set_unlock(struct set *set)
{
    biased_release(&set->lock, HOLD_SET);
}

/* All the rest is under the set's lock. */

static ALWAYS_INLINE bool watch_is_active(const struct watch *watch)
{
    return watch->wanted.present && !watch->wanted.fired;
}

/* The events that only its path can tell of, and that the real set is not asked for. */
static inline uint32_t watch_own_events(const struct watch *watch)
{
    return watch->plugged && unlikely(watch->sock->own_output) && !watch->watcher.unsure
               ? OUTPUT_EVENTS
               : 0;
}

/* Whether what its path has found is news to an edge-triggered watch. */
static inline bool watch_has_edge(const struct watch *watch, unsigned found,
                                  const struct edges *edges)
{
    return ((found & EPOLLIN) && edges->arrivals != watch->reported.arrivals) ||
           ((found & watch_own_events(watch)) && edges->refusals != watch->reported.refusals);
}

static inline void watch_check_soon(struct watch *watch)
{
    if (!link_listed(&watch->to_check))
        list_append(&watch->set->to_check, &watch->to_check);
}

/* Makes the real set agree with the program. */
void watch_sync(struct watch *watch);

void watch_plug(struct watch *watch);
void watch_unplug(struct watch *watch);

/* Moves a plugged watch between its bells and being polled. */
void watch_set_ringing(struct watch *watch, bool ringing);

/* The set cannot be exact for this socket, so the next tick pins it. */
void watch_send_back(struct watch *watch, enum reason reason);

struct watch *watch_find(const struct set *set, uint64_t data);
void watch_index(struct watch *watch);
void watch_unindex(struct watch *watch);

/* Takes the bells that have rung onto the list to check. Returns whether any had. */
bool set_hear_bells(struct set *set);

/* With a plan, tells the senders that the set sleeps; with NULL, that it is awake. */
void set_mark_asleep(struct set *set, struct sleep_plan *plan, bool soon);

/* If threads sleep in the real set, and the watch is ready on its path, wakes one. */
void watch_wake_sleeper(struct watch *watch);

/* What the socket's paths have for it, as sock_ops.ready. */
unsigned watch_ready(struct watch *watch, struct edges *edges);

void set_free_tables(struct set *set);
