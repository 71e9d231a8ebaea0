#include "episode.h"

#include <stdlib.h>

struct episode episode;

unsigned below(unsigned limit)
{
    return rand_r(&episode.random) % limit;
}

bool has(enum feature feature)
{
    return episode.features >> feature & 1;
}

struct op new_op(enum call call, int actor, int fd)
{
    struct op op = {.call = call, .actor = actor, .fd = fd, .random = below(RAND_MAX)};
    op.end = fd > 0 ? episode.holds[actor][fd] : NOTHING;
    op.in_thread = has(THREADS) && call < CALL_FORK && !below(8);
    return op;
}

int any_actor(bool alive)
{
    for (unsigned i = 0, first = below(ACTORS); i < ACTORS; i++)
        if (episode.alive[(first + i) % ACTORS] == alive)
            return (int)(first + i) % ACTORS;
    return -1;
}

uint64_t holding(int actor, int low, int high)
{
    uint64_t fds = 0;
    for (int fd = 0; fd < FDS; fd++)
        fds |= (uint64_t)(episode.holds[actor][fd] >= low && episode.holds[actor][fd] <= high)
               << fd;
    return fds;
}

uint64_t sockets_of(int actor)
{
    return holding(actor, FIRST_END, ENDS);
}

int any_of(uint64_t fds)
{
    for (unsigned skip = fds ? below(__builtin_popcountll(fds)) : 0; skip; skip--)
        fds &= fds - 1;
    return fds ? __builtin_ctzll(fds) : -1;
}

bool has_room(int actor)
{
    return __builtin_popcountll(holding(actor, EPOLL_SET, ENDS)) < FDS_USED;
}

struct end *end_at(int actor, int fd)
{
    return &episode.ends[episode.holds[actor][fd]];
}

struct end *peer_at(int actor, int fd)
{
    return &episode.ends[episode.holds[actor][fd] ^ 1];
}

bool has_ended(int actor, int fd)
{
    int peer = episode.holds[actor][fd] ^ 1;
    uint64_t held = 0;
    for (int other = 0; other < ACTORS; other++)
        held |= holding(other, peer, peer);
    return !held || end_at(actor, fd)->shut;
}

bool find_peer(int actor, int fd, struct op *op)
{
    int peer = op->end = episode.holds[actor][fd] ^ 1;
    for (unsigned i = 0, first = below(ACTORS); i < ACTORS; i++) {
        op->actor = (int)(first + i) % ACTORS;
        op->fd = any_of(holding(op->actor, peer, peer));
        if (op->actor != actor && op->fd >= 0)
            return true;
    }
    return false;
}

bool may_hand_over(int actor, int fd)
{
    const struct end *end = end_at(actor, fd);

    return end->kind != UDP || end->unread <= !end->bereaved;
}

static const struct {
    void (*run)(int actor, int fd);
    unsigned weight;
    enum feature feature;
} steps[] = {
    {step_send, 600, ALWAYS},       {step_receive, 600, ALWAYS},   {step_poll, 200, ALWAYS},
    {step_epoll_wait, 200, ALWAYS}, {step_epoll_ctl, 100, ALWAYS}, {step_query, 100, ALWAYS},
    {step_connect, 30, ALWAYS},     {step_tidy, 100, ALWAYS},      {step_promote, 4, ALWAYS},
    {step_close, 10, ENDINGS},      {step_shutdown, 10, ENDINGS},  {step_dup, 10, DUPS},
    {step_fork, 5, FORKS},          {step_exit, 3, FORKS},         {step_exec, 3, EXECS},
    {step_pass, 5, PASSING},        {step_option, 20, OPTIONS},    {step_flood, 6, FLOODS},
    {step_pause, 2, PAUSES},
};

static void step(void)
{
    unsigned choice;
    do
        choice = below(COUNT_OF(steps));
    while (!has(steps[choice].feature) || below(600) >= steps[choice].weight);

    int actor = any_actor(true), fd = any_of(sockets_of(actor));
    (fd < 0 ? step_connect : steps[choice].run)(actor, fd);
}

void episode_run(unsigned count)
{
    static const char *const settings[] = {"SHUNT_PROMOTE_AFTER=0", "SHUNT_PROMOTE_AFTER=4",
                                           "SHUNT_PROFILE=default", "SHUNT_PROFILE=efficient"};
    episode =
        (struct episode){.random = run.seed * 2654435761u, .end_count = FIRST_END, .alive = {true}};
    episode.features = 1 << ALWAYS | !!below(4) << ENDINGS;
    for (enum feature feature = DUPS; feature < FEATURES; feature++)
        episode.features |= !below(3) << feature;
    episode.features &= ~(is_on_detour() << SHARED_SETS);
    /* A known difference: the kernel makes an edge of unread datagrams at an error or a shutdown.
     */
    if (run.wire && has(ENDINGS))
        episode.features &= ~(1U << EDGES);

    worlds_start(settings[below(COUNT_OF(settings))]);
    step_fork(0, 0);
    step_fork(any_actor(true), 0);
    for (uint64_t last = run.calls + count; run.calls < last;)
        step();
    worlds_end();
}
