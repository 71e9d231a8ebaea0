#include <sys/epoll.h>

#include "base/clock.h"
#include "keeper/keeper.h"

static int set;
static unsigned holds;
static struct keeper_event *timed; /* the earliest first */

bool keeper_loop_open(void)
{
    set = epoll_create1(EPOLL_CLOEXEC);
    return set >= 0;
}

bool keeper_watch(struct keeper_event *event, int fd, uint32_t events)
{
    struct epoll_event interest = {.events = events, .data.ptr = event};

    if (epoll_ctl(set, event->fd == fd ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &interest))
        return false;
    event->fd = fd;
    return true;
}

static void forget_deadline(struct keeper_event *event)
{
    if (!event->deadline)
        return;
    struct keeper_event **place = &timed;
    while (*place != event)
        place = &(*place)->next_timed;
    *place = event->next_timed;
    event->deadline = 0;
}

void keeper_at(struct keeper_event *event, uint64_t deadline)
{
    struct keeper_event **place = &timed;

    forget_deadline(event);
    while (*place && (*place)->deadline <= deadline)
        place = &(*place)->next_timed;
    event->deadline = max_u64(deadline, 1);
    event->next_timed = *place;
    *place = event;
}

void keeper_cancel(struct keeper_event *event)
{
    forget_deadline(event);
    if (event->fd >= 0)
        epoll_ctl(set, EPOLL_CTL_DEL, event->fd, NULL);
    event->fd = -1;
}

void keeper_hold(void)
{
    holds++;
}

void keeper_release(void)
{
    holds--;
}

static int milliseconds_to_wait(void)
{
    if (!timed)
        return -1;
    uint64_t now = clock_now();
    uint64_t wait = timed->deadline - min_u64(now, timed->deadline);
    return (int)((min_u64(wait, 3600 * SECOND) + MILLISECOND - 1) / MILLISECOND);
}

void keeper_loop_run(void)
{
    while (holds) {
        /* One at a time, so that a callback may free any event. */
        struct epoll_event ready;
        if (epoll_wait(set, &ready, 1, milliseconds_to_wait()) == 1) {
            struct keeper_event *event = ready.data.ptr;
            event->fire(event);
        }
        if (timed && timed->deadline <= clock_now()) {
            struct keeper_event *event = timed;
            forget_deadline(event);
            event->fire(event);
        }
    }
}
