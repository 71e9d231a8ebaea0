/* A dedicated device's AF_XDP sockets. */
#include <linux/if_xdp.h>

#include "base/sys.h"
#include "path/wire/state.h"

#define KICKS 4

static bool map_ring(struct queue_ring *ring, int socket, const struct xdp_ring_offset *offsets,
                     uint64_t place, size_t size)
{
    uint8_t *memory = wire_map_shared(socket, offsets->desc + size, place, true);

    if (!memory)
        return false;
    *ring = (struct queue_ring){(uint32_t *)(memory + offsets->producer),
                                (uint32_t *)(memory + offsets->consumer), memory + offsets->desc};
    return true;
}

bool queue_open(struct queue *queue, int socket, int frames)
{
    struct xdp_mmap_offsets offsets = {0};

    queue->frames = wire_map_shared(frames, WIRE_FRAMES_SIZE, 0, true);
    sys(close, frames);
    if (!queue->frames ||
        !sys_get_option(socket, SOL_XDP, XDP_MMAP_OFFSETS, &offsets, sizeof offsets) ||
        !map_ring(&queue->receive, socket, &offsets.rx, XDP_PGOFF_RX_RING,
                  WIRE_RECEIVE_FRAMES * sizeof(struct xdp_desc)) ||
        !map_ring(&queue->fill, socket, &offsets.fr, XDP_UMEM_PGOFF_FILL_RING,
                  WIRE_RECEIVE_FRAMES * sizeof(uint64_t)) ||
        !map_ring(&queue->send, socket, &offsets.tx, XDP_PGOFF_TX_RING,
                  WIRE_SEND_FRAMES * sizeof(struct xdp_desc)) ||
        !map_ring(&queue->completion, socket, &offsets.cr, XDP_UMEM_PGOFF_COMPLETION_RING,
                  WIRE_SEND_FRAMES * sizeof(uint64_t))) {
        sys(close, socket);
        return false;
    }
    for (uint64_t i = 0; i < WIRE_RECEIVE_FRAMES; i++)
        ((uint64_t *)queue->fill.entries)[i] = i * WIRE_FRAME_SIZE;
    store_release(queue->fill.producer, WIRE_RECEIVE_FRAMES);
    return hidden_keep(&queue->socket, socket);
}

static long kick(struct queue *queue)
{
    return sys(sendto, hidden_fd(&queue->socket), NULL, 0, MSG_DONTWAIT);
}

bool queue_poll(struct queue *queue)
{
    if (load_acquire(queue->receive.producer) != load_acquire(queue->receive.consumer))
        return true;

    /* With zero copy this call runs the driver, in place of an interrupt. */
    if (queue->zero_copy)
        sys(recvfrom, hidden_fd(&queue->socket), NULL, 0, MSG_DONTWAIT);
    if (unlikely(load_relaxed(&queue->stalled)) && kick(queue) != -EAGAIN)
        store_relaxed(&queue->stalled, false);
    return false;
}

void queue_pump(struct queue *queue)
{
    const struct xdp_desc *arrivals = queue->receive.entries;
    uint64_t *vacant = queue->fill.entries;
    uint32_t next = *queue->receive.consumer, end = load_acquire(queue->receive.producer);
    uint32_t filled = *queue->fill.producer;

    if (next == end)
        return;
    for (; next != end; next++) {
        struct xdp_desc arrival = arrivals[next % WIRE_RECEIVE_FRAMES];
        const uint8_t *frame = queue->frames + arrival.addr;
        struct wire_label label;

        memcpy(&label, frame, sizeof label);
        if (!wire_pump_ring(label.ring_position))
            break;
        wire_deliver(&(struct wire_record){.name = label.name,
                                           .kind = WIRE_RECORD_RAW,
                                           .device = queue->device,
                                           .size = arrival.len - WIRE_ETHERNET_SIZE,
                                           .passed = label.passed},
                     frame + WIRE_ETHERNET_SIZE);
        vacant[filled++ % WIRE_RECEIVE_FRAMES] = arrival.addr;
    }
    store_release(queue->receive.consumer, next);
    store_release(queue->fill.producer, filled);
    if (next - queue->returned >= WIRE_RECEIVE_FRAMES / 16)
        store_release(&queue->backlog->returned, queue->returned = next);
}

static uint64_t next_frame(const struct queue *queue)
{
    return (WIRE_RECEIVE_FRAMES + *queue->send.producer % WIRE_SEND_FRAMES) * WIRE_FRAME_SIZE;
}

/* Frames are used in turn: a device finishes them in order, and a copy is made before the kick
 * returns. */
uint8_t *queue_room(struct queue *queue)
{
    uint32_t completed = load_acquire(queue->completion.producer);

    store_release(queue->completion.consumer, completed);
    if (*queue->send.producer - completed < WIRE_SEND_FRAMES)
        return queue->frames + next_frame(queue);
    kick(queue);
    return NULL;
}

void queue_send(struct queue *queue, size_t size)
{
    struct xdp_desc *departures = queue->send.entries;
    uint32_t next = *queue->send.producer;

    departures[next % WIRE_SEND_FRAMES] = (struct xdp_desc){next_frame(queue), (uint32_t)size, 0};
    store_release(queue->send.producer, next + 1);
    for (int kicks = 0; kicks < KICKS; kicks++)
        if (kick(queue) != -EAGAIN)
            return;
    store_relaxed(&queue->stalled, true);
}
