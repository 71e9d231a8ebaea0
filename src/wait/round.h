/* The events of one epoll_wait(): one for each socket, merged from the kernel and from its path.
 * All of this is under the set's lock. */
#pragma once

#include "wait/set.h"

struct round {
    struct set *set;
    const struct epoll_call *call;
    uint32_t serial; /* the set's */
    int count;
    bool ask_kernel; /* a path has said so */
    bool asked;      /* a second answer would repeat the kernel's events */
    bool unchecked;  /* there was no room for all that may be ready */
};

static inline bool round_has(const struct round *round, const struct watch *watch)
{
    return watch->round == round->set->round && watch->slot < (uint32_t)round->count &&
           round->call->events[watch->slot].data.u64 == watch->data;
}

/* Adds what the paths have. */
void round_look(struct round *round);

/* Takes in `count` events that the kernel, asked in that round, has put behind those of this one.
 * Returns whether any was for something that no path would have told of. */
bool round_take_events(struct round *round, long count, uint32_t asked_in);
