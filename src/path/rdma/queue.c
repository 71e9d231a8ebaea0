#include "path/rdma/queue.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/loader.h"
#include "base/pool.h"
#include "base/sys.h"

/* The macros of these names would link to the library. */
#undef ibv_reg_mr
#undef ibv_query_port

#define VERBS_FUNCTIONS(X)      \
    X(ibv_get_device_list)      \
    X(ibv_free_device_list)     \
    X(ibv_open_device)          \
    X(ibv_close_device)         \
    X(ibv_get_async_event)      \
    X(ibv_ack_async_event)      \
    X(ibv_query_device)         \
    X(ibv_query_port)           \
    X(ibv_alloc_pd)             \
    X(ibv_dealloc_pd)           \
    X(ibv_reg_mr)               \
    X(ibv_dereg_mr)             \
    X(ibv_create_comp_channel)  \
    X(ibv_destroy_comp_channel) \
    X(ibv_create_cq)            \
    X(ibv_destroy_cq)           \
    X(ibv_get_cq_event)         \
    X(ibv_ack_cq_events)        \
    X(ibv_create_qp)            \
    X(ibv_modify_qp)            \
    X(ibv_destroy_qp)
LOADER(verbs, VERBS_FUNCTIONS)

#define MOST_DEVICES 16
#define LEAST_DEPTH 64
#define WANTED_INLINE 256
/* Rings are larger than the least only while all together lock less than this, or than half of the
 * process's limit. */
#define AMPLE_MEMORY ((size_t)128 * 1024 * 1024)
/* 4.096 us << 16 is 268 ms. Seven retries then find a dead link within a few seconds, where the
 * subnet's own figure can take a minute. A false alarm only costs a retreat. */
#define LONGEST_ACK_TIMEOUT 16
#define SHORT_NOT_READY_TIMER 1 /* 10 us */

/* Open only while it has queues: the kernel refuses its descriptor once the process changes user.
 */
struct rdma_device {
    struct ibv_context *context;
    struct hidden commands, events;
    unsigned queues;
    bool broken;
};

static struct rdma_device devices[MOST_DEVICES];
static unsigned queues_open;
static size_t locked_bytes;
static bool library_lost;

void rdma_queue_after_fork(bool in_library)
{
    memset(devices, 0, sizeof devices);
    queues_open = 0;
    locked_bytes = 0;
    library_lost |= in_library;
}

/* The program may have claimed a descriptor's number since the last call. */
static struct ibv_context *context_of(struct rdma_device *device)
{
    if (unlikely(device->context->cmd_fd != hidden_fd(&device->commands)))
        device->context->cmd_fd = hidden_fd(&device->commands);
    if (unlikely(device->context->async_fd != hidden_fd(&device->events)))
        device->context->async_fd = hidden_fd(&device->events);
    return device->context;
}

static void close_device(struct rdma_device *device)
{
    device->context->cmd_fd = hidden_release(&device->commands);
    device->context->async_fd = hidden_release(&device->events);
    verbs.ibv_close_device(device->context);
    device->context = NULL;
    device->broken = false;
}

/* A queue pair's own errors also fail its requests, and a port may come back in time. */
static bool is_fatal(enum ibv_event_type type)
{
    return type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR;
}

void rdma_queue_hear_devices(void)
{
    struct ibv_async_event event;

    for (struct rdma_device *device = devices; device < devices + MOST_DEVICES; device++) {
        bool broken = false;

        if (!device->context)
            continue;
        while (verbs.ibv_get_async_event(context_of(device), &event) == 0) {
            broken |= is_fatal(event.event_type);
            verbs.ibv_ack_async_event(&event);
        }
        if (broken || errno == EIO)
            store_relaxed(&device->broken, true);
    }
}

bool rdma_queue_is_broken(const struct rdma_queue *queue)
{
    return load_relaxed(&queue->device->broken);
}

static struct ibv_context *open_context(const char *name)
{
    struct ibv_device **all = verbs.ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;

    if (!all)
        return NULL;
    for (struct ibv_device **one = all; *one && !context; one++)
        if (!strncmp((*one)->name, name, IBV_SYSFS_NAME_MAX))
            context = verbs.ibv_open_device(*one);
    verbs.ibv_free_device_list(all);
    return context;
}

static struct rdma_device *find_device(const char *name)
{
    struct rdma_device *unused = NULL;

    for (struct rdma_device *device = devices; device < devices + MOST_DEVICES; device++) {
        if (!device->context)
            unused = device;
        else if (!device->broken &&
                 !strncmp(device->context->device->name, name, IBV_SYSFS_NAME_MAX))
            return device;
    }
    if (!unused || !(unused->context = open_context(name)))
        return NULL;

    sys(fcntl, unused->context->async_fd, F_SETFL, O_NONBLOCK);
    bool kept = hidden_keep(&unused->commands, unused->context->cmd_fd);
    if (hidden_keep(&unused->events, unused->context->async_fd) && kept)
        return unused;
    close_device(unused);
    return NULL;
}

static bool read_limits(struct rdma_queue *queue, struct ibv_context *context, uint8_t port,
                        uint64_t *most_region)
{
    struct ibv_device_attr device;
    struct ibv_port_attr link = {0};

    if (verbs.ibv_query_device(context, &device) ||
        verbs.ibv_query_port(context, port, (struct _compat_ibv_port_attr *)&link))
        return false;
    queue->depth = min_u64(RDMA_MOST_DEPTH, min_u64(device.max_qp_wr, device.max_cqe));
    queue->most_message = link.max_msg_sz;
    queue->mtu = link.active_mtu;
    *most_region = device.max_mr_size;
    return queue->depth >= LEAST_DEPTH && link.max_msg_sz >= RDMA_PREFACE &&
           device.max_mr_size >= RDMA_LEAST_RING;
}

static uint32_t grant_ring(uint64_t wish)
{
    struct rlimit limit = {0};

    sys(prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit);
    uint64_t ample = min_u64(AMPLE_MEMORY, limit.rlim_cur / 2);
    uint32_t size = rdma_ring_within(min_u64(wish, ample - min_u64(ample, locked_bytes)));
    locked_bytes += size;
    return size;
}

static bool register_rings(struct rdma_queue *queue, struct rdma_ledger *ledger, uint64_t most)
{
    queue->send_ring = grant_ring(min_u64(ledger->wish, most));
    queue->receive_ring = grant_ring(min_u64(ledger->peer_wish, most));
    queue->ring = pages_get(queue->receive_ring);
    if (!queue->ring)
        return false;
    /* Otherwise each fork would copy it, since it is pinned. */
    sys(madvise, queue->ring, queue->receive_ring, MADV_DONTFORK);
    queue->receive_region = verbs.ibv_reg_mr(queue->domain, queue->ring, queue->receive_ring,
                                             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    queue->send_region =
        verbs.ibv_reg_mr(queue->domain, rdma_send_ring(ledger), queue->send_ring, 0);
    return queue->receive_region && queue->send_region;
}

static bool make_completion_queues(struct rdma_queue *queue, struct ibv_context *context)
{
    int vector = (int)(queues_open % max_u64(context->num_comp_vectors, 1));

    queue->channel = verbs.ibv_create_comp_channel(context);
    if (!queue->channel)
        return false;
    sys(fcntl, queue->channel->fd, F_SETFL, O_NONBLOCK);
    if (!hidden_keep(&queue->channel_fd, queue->channel->fd))
        return false;
    queue->channel->fd = hidden_fd(&queue->channel_fd);
    /* A failure completes every request, signalled or not, so each has room for its whole queue. */
    queue->sent = verbs.ibv_create_cq(context, (int)queue->depth, NULL, NULL, vector);
    queue->received = verbs.ibv_create_cq(context, (int)queue->depth, NULL, queue->channel, vector);
    return queue->sent && queue->received;
}

/* No query gives the inline limit: a device refuses too much, and reports what it granted. */
static bool make_pair(struct rdma_queue *queue)
{
    for (uint32_t wanted = WANTED_INLINE;; wanted = wanted > 32 ? wanted / 2 : 0) {
        struct ibv_qp_init_attr attributes = {.send_cq = queue->sent,
                                              .recv_cq = queue->received,
                                              .cap = {queue->depth, queue->depth, 1, 1, wanted},
                                              .qp_type = IBV_QPT_RC};
        queue->pair = verbs.ibv_create_qp(queue->domain, &attributes);
        queue->most_inline = attributes.cap.max_inline_data;
        if (queue->pair || !wanted)
            return queue->pair;
    }
}

static bool take_step(struct rdma_queue *queue, const struct rdma_ledger *ledger, unsigned step)
{
    struct ibv_qp_attr attributes = ledger->way.steps[step].attributes;

    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    attributes.dest_qp_num = ledger->peer.queue_pair;
    /* On RoCE the connection manager knows only the caller's MTU. */
    attributes.path_mtu = min_u64(attributes.path_mtu, min_u64(queue->mtu, ledger->peer.mtu));
    attributes.min_rnr_timer = SHORT_NOT_READY_TIMER;
    if (!attributes.timeout || attributes.timeout > LONGEST_ACK_TIMEOUT)
        attributes.timeout = LONGEST_ACK_TIMEOUT;
    context_of(queue->device);
    return verbs.ibv_modify_qp(queue->pair, &attributes, ledger->way.steps[step].mask) == 0;
}

enum reason rdma_queue_open(struct rdma_queue *queue, struct rdma_ledger *ledger)
{
    if (library_lost || !verbs_load("libibverbs.so.1"))
        return REASON_RDMA_LIBRARY;
    if (queues_open >= RDMA_MOST_QUEUES)
        return REASON_RDMA_FULL;
    queue->device = find_device(ledger->way.device);
    if (!queue->device)
        return REASON_RDMA_DEVICE;
    queue->device->queues++;
    queues_open++;

    struct ibv_context *context = context_of(queue->device);
    uint64_t most_region;
    if (!read_limits(queue, context, ledger->way.steps[0].attributes.port_num, &most_region))
        return REASON_RDMA_DEVICE;
    queue->domain = verbs.ibv_alloc_pd(context);
    if (!queue->domain)
        return REASON_RDMA_FULL;
    if (!register_rings(queue, ledger, most_region))
        return REASON_RDMA_MEMORY;
    if (!make_completion_queues(queue, context) || !make_pair(queue) ||
        !take_step(queue, ledger, 0) || !rdma_queue_expect(queue, queue->depth))
        return REASON_RDMA_FULL;
    return REASON_NONE;
}

bool rdma_queue_connect(struct rdma_queue *queue, const struct rdma_ledger *ledger)
{
    return take_step(queue, ledger, 1) && take_step(queue, ledger, 2);
}

/* Whatever the device refuses to destroy goes with its descriptor, and keeps its pages pinned. */
void rdma_queue_close(struct rdma_queue *queue)
{
    if (!queue->device)
        return;
    context_of(queue->device);
    if (queue->pair)
        verbs.ibv_destroy_qp(queue->pair);
    if (queue->sent)
        verbs.ibv_destroy_cq(queue->sent);
    if (queue->received)
        verbs.ibv_destroy_cq(queue->received);
    if (queue->channel) {
        int fd = queue->channel->fd = hidden_release(&queue->channel_fd);
        if (verbs.ibv_destroy_comp_channel(queue->channel))
            sys(close, fd);
    }
    if (queue->send_region)
        verbs.ibv_dereg_mr(queue->send_region);
    if (queue->receive_region)
        verbs.ibv_dereg_mr(queue->receive_region);
    if (queue->ring)
        pages_put(queue->ring, queue->receive_ring);
    locked_bytes -= queue->send_ring + queue->receive_ring;
    if (queue->domain)
        verbs.ibv_dealloc_pd(queue->domain);
    queues_open--;
    if (!--queue->device->queues)
        close_device(queue->device);
}

bool rdma_queue_post(struct rdma_queue *queue, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;

    context_of(queue->device);
    return ibv_post_send(queue->pair, request, &refused) == 0;
}

bool rdma_queue_expect(struct rdma_queue *queue, unsigned count)
{
    struct ibv_recv_wr chain[16], *refused;
    int error = 0;

    context_of(queue->device);
    for (unsigned i = 0; i < COUNT_OF(chain); i++)
        chain[i] = (struct ibv_recv_wr){.next = i ? &chain[i - 1] : NULL};
    for (unsigned length; count && !error; count -= length) {
        length = min_u64(count, COUNT_OF(chain));
        error = ibv_post_recv(queue->pair, &chain[length - 1], &refused);
    }
    return !error;
}

/* Reading the channel is a cancellation point, and always ends with an error. */
bool rdma_queue_arm(struct rdma_queue *queue)
{
    int cancel_state, saved = errno;
    struct ibv_cq *fired;
    void *unused;

    context_of(queue->device);
    queue->channel->fd = hidden_fd(&queue->channel_fd);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    while (verbs.ibv_get_cq_event(queue->channel, &fired, &unused) == 0)
        verbs.ibv_ack_cq_events(fired, 1);
    bool armed = errno == EAGAIN && ibv_req_notify_cq(queue->received, 0) == 0;
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved;
    return armed;
}
