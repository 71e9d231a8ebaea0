#include "proc/answer.h"

#include "base/meeting.h"
#include "control/keeper.h"
#include "control/stats_walk.h"
#include "proc/process.h"
#include "proc/rendezvous.h"
#include "proc/service.h"

static struct source listener, callers[4];
static int records;
static bool complete;

/* Pools are never unmapped, so every link can be followed with no lock. */
static bool fetch(struct stats_walk *walk, const void *from, void *to, size_t size)
{
    (void)walk;
    memcpy(to, from, size);
    return true;
}

static bool store(struct stats_walk *walk, void *to, const void *from, size_t size)
{
    return fetch(walk, from, to, size);
}

/* Addresses would undo the layout's randomness. */
static void take(struct stats_walk *walk, const struct stats_record *record)
{
    struct stats_record copy = *record;

    (void)walk;
    if (copy.tag == TAG_PROCESS)
        copy.process.sockets = copy.process.threads = NULL, copy.process.private_bytes = NULL;
    if (copy.tag == TAG_SOCKET)
        copy.socket.groups = NULL;
    if (copy.tag == TAG_GROUP)
        copy.group.next = NULL;
    complete &= sys(write, records, &copy, sizeof copy) == sizeof copy;
}

static void answer(struct source *caller)
{
    struct stats_walk walk = {&stats, fetch, store, take};
    struct keeper_message message = {0};

    if (keeper_receive(caller->fd, &message) == 0) {
        keeper_close_fds(&message);
        complete = true;
        records = (int)sys(memfd_create, "shunt-stats", 0);
        if (stats_walk(&walk, message.op) && complete)
            keeper_send(caller->fd, &(struct keeper_message){.fds = {records}, .fd_count = 1});
        sys(close, records);
        if (message.op == STATS_OFF)
            service_sweep();
    }
    rendezvous_close(caller);
}

/* The oldest caller gives way, so none can hold a place. */
static void admit(struct source *source)
{
    static unsigned turn;
    int fd = (int)sys(accept4, source->fd, NULL, NULL, SOCK_NONBLOCK);
    uint32_t user = (uint32_t)sys(getuid);

    /* The user who starts a setuid program does not own it. */
    if (fd < 0 || !meeting_is_with(fd, user == sys(geteuid) ? user : 0)) {
        sys(close, fd);
        if (fd == -EMFILE || fd == -ENFILE)
            rendezvous_close(source);
        return;
    }
    struct source *caller = &callers[turn++ % COUNT_OF(callers)];
    rendezvous_close(caller);
    rendezvous_watch(caller, fd, answer);
}

void answer_start(void)
{
    char name[STATS_NAME_ROOM];
    int fd = meeting_listen(stats_listener_name(name, process.pid));

    for (size_t i = 0; i < COUNT_OF(callers); i++)
        callers[i].fd = -1;
    if (fd >= 0)
        rendezvous_watch(&listener, fd, admit);
}
