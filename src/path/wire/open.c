/* Getting the rings and sockets from the keeper. They then last as long as the process. */
#include <sys/auxv.h>
#include <sys/mman.h>

#include "base/sys.h"
#include "path/wire/state.h"
#include "path/wire/stream.h"

struct wire wire;
struct lock wire_lock;

/* Held while the keeper is asked, and so over the opening. */
static struct lock link_lock;
static enum reason refusal;

void *wire_map_shared(int fd, size_t size, uint64_t offset, bool writable)
{
    long memory =
        sys(mmap, NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, offset);

    if (memory < 0)
        return NULL;
    sys(madvise, memory, size, MADV_DONTFORK);
    return (void *)memory;
}

static bool map_ring(struct ring *ring, int fd, size_t size)
{
    size_t page = getauxval(AT_PAGESZ);

    ring->consumer = wire_map_shared(fd, page, 0, true);
    ring->producer = wire_map_shared(fd, page + 2 * size, page, false);
    if (!ring->consumer || !ring->producer)
        return false;
    ring->data = (const uint8_t *)ring->producer + page;
    return true;
}

static int ask(enum wire_op op, struct keeper_message *reply)
{
    struct keeper_message request = {.service = KEEPER_WIRE, .op = op};
    return keeper_call(hidden_fd(&wire.link), &request, reply);
}

/* Packets are steered to a queue once the keeper has made it, so all or none must be usable. */
static bool open_queues(struct wire_shared *shared)
{
    for (int turn = 0; turn < WIRE_QUEUES + WIRE_DEVICES; turn++) {
        struct wire_queue_reply made;
        struct keeper_message reply = {.body = &made, .size = sizeof made};
        struct queue *queue = &wire.queues[wire.queue_count];
        int error = ask(WIRE_OP_QUEUE, &reply);

        if (error && error != reply.result)
            return false;
        if (error) {
            keeper_close_fds(&reply);
            if (error == -ENOENT)
                break;
            log_at(LOG_WARN, "a dedicated interface is used as shared: %s",
                   strerrordesc_np(-error));
            continue;
        }
        *queue =
            (struct queue){.device = made.device,
                           .zero_copy = made.zero_copy,
                           .backlog = &shared->backlogs[made.device * WIRE_QUEUES + made.index]};
        if (!queue_open(queue, reply.fds[0], reply.fds[1]))
            return false;
        if (!wire.senders[made.device])
            wire.senders[made.device] = queue;
        wire.queue_count++;
    }
    return true;
}

static void start_afresh(void)
{
    memset(&wire, 0, sizeof wire);
    wire_lock = link_lock = (struct lock){0};
    wire_forget_bell();
    wire_stream_after_fork();
}

static enum reason meet_keeper(void)
{
    struct keeper_message reply = {0};
    int link = keeper_connect();

    if (link < 0)
        return REASON_KEEPER;
    wire.link.forked = start_afresh;
    if (!hidden_keep(&wire.link, link))
        return REASON_RESOURCES;
    int error = ask(WIRE_OP_OPEN, &reply);
    if (error) {
        log_at(LOG_WARN, "the keeper cannot attach: %s", strerrordesc_np(-error));
        return error == -ENOENT ? REASON_KEEPER : REASON_WIRE_FULL;
    }

    struct wire_shared *shared =
        wire_map_shared(reply.fds[WIRE_FD_SHARED], sizeof *shared, 0, true);
    bool good = hidden_keep(&wire.datagram_socket, exchange(&reply.fds[WIRE_FD_DATAGRAMS], -1)) &&
                hidden_keep(&wire.stream_socket, exchange(&reply.fds[WIRE_FD_STREAMS], -1)) &&
                map_ring(&wire.ring, reply.fds[WIRE_FD_RING], WIRE_RING_SIZE) && shared;
    for (unsigned i = 0; i < COUNT_OF(wire.loops); i++) {
        int *loop = &reply.fds[WIRE_FD_LOOP_V4 + i];
        wire.loops[i].fd = -1;
        good = good && (WIRE_FD_LOOP_V4 + i >= reply.fd_count ||
                        hidden_keep(&wire.loops[i], exchange(loop, -1)));
    }
    keeper_close_fds(&reply);
    if (!good || !open_queues(shared))
        return REASON_RESOURCES;
    store_release(&wire.shared, shared);
    return REASON_NONE;
}

static bool open_bells(void)
{
    struct keeper_message reply = {0};
    bool good = ask(WIRE_OP_BELLS, &reply) == 0;

    for (unsigned i = 0; good && i < WIRE_BELLS; i++) {
        struct wire_bell *bell = &wire.bells[i];
        if (!link_listed(&bell->descriptor.link))
            good = map_ring(&bell->ring, reply.fds[i], 0) &&
                   hidden_keep(&bell->descriptor, exchange(&reply.fds[i], -1));
    }
    keeper_close_fds(&reply);
    return good;
}

enum reason wire_open(bool bells)
{
    lock_take(&link_lock);
    if (!wire.shared && !refusal && !self.is_library) {
        refusal = meet_keeper();
        if (refusal) {
            hidden_close(&wire.link);
            hidden_close(&wire.datagram_socket);
            hidden_close(&wire.stream_socket);
            for (unsigned i = 0; i < COUNT_OF(wire.loops); i++)
                hidden_close(&wire.loops[i]);
            while (wire.queue_count)
                hidden_close(&wire.queues[--wire.queue_count].socket);
        }
    }
    enum reason reason = wire.shared || refusal ? refusal : REASON_COLD;
    if (!reason && bells && !link_listed(&wire.bells[WIRE_BELLS - 1].descriptor.link) &&
        !open_bells())
        reason = REASON_RESOURCES;
    lock_release(&link_lock);
    return reason;
}

int wire_keeper_call(const struct keeper_message *request, struct keeper_message *reply)
{
    lock_take(&link_lock);
    int result = wire.shared ? keeper_call(hidden_fd(&wire.link), request, reply) : -ENOTCONN;
    lock_release(&link_lock);
    return result;
}
