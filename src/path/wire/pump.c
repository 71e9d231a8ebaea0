/* Taking what BPF has put in the ring to the taps. */
#include <linux/bpf.h>

#include "base/clock.h"
#include "path/wire/state.h"

/* BPF reads the published position for every packet, so it is left alone most of the time. */
#define PUBLISH_EVERY (WIRE_RING_SIZE / 32)

/* A backlog lies in another core's cache. */
#define READ_AHEAD 1024

#define SPINS_BEFORE_WAITING 200

static struct wire_tap *tap_named(struct wire_name name)
{
    struct wire_tap *tap = wire.taps[name.slot % WIRE_SLOTS];
    return tap && tap->serial == name.serial ? tap : NULL;
}

void wire_deliver(const struct wire_record *record, const uint8_t *ip)
{
    const struct wire_device *device = &wire.shared->devices[record->device % WIRE_DEVICES];
    struct wire_tap *tap = tap_named(record->name);
    struct wire_frame frame;

    if (!tap)
        return;
    frame.diverted = record->kind == WIRE_RECORD_DIVERTED;
    if (packet_parse(ip, record->size, &frame.packet) &&
        (record->kind != WIRE_RECORD_RAW || packet_verify(&frame.packet, device->unfinished))) {
        frame.ifindex = (int)device->ifindex;
        frame.passed = record->passed;
        frame.arrival = record->time;
        tap->ops->deliver(tap, &frame);
        if (tap->ops->flush && !tap->flush_due) {
            tap->flush_due = true;
            tap->next_flush = wire.to_flush;
            wire.to_flush = tap;
        }
    }
    tap->pumped++;
}

static void learn_route(const struct wire_record *record, const uint8_t *headers)
{
    uint8_t ip[IPV6_HEADER_SIZE + TCP_HEADER_MIN] = {0};
    struct wire_tap *tap = tap_named(record->name);
    struct packet sent;

    if (!tap || record->size <= record->link_size)
        return;
    memcpy(ip, headers + record->link_size, min_u64(sizeof ip, record->size - record->link_size));

    /* The parser reads no more than these headers, whatever size they give. */
    if (!packet_parse(ip, SIZE_MAX, &sent))
        return;
    struct wire_route route = {
        .expires = clock_coarse() + WIRE_TRUST_NS,
        .generation = record->generation,
        .ifindex = (int)wire.shared->devices[record->device].ifindex,
        .next_id = (uint16_t)((ip[4] << 8 | ip[5]) + 1),
        .device = record->device,
        .link_size = record->link_size,
        .size = (uint8_t)(record->link_size + packet_ip_size(ip)),
    };
    memcpy(route.headers, headers, route.size);
    tap->ops->learned(tap, &route, &sent);
}

bool wire_pump_ring(uint32_t until)
{
    while ((int32_t)(until - (uint32_t)wire.position) > 0) {
        const uint8_t *at = wire.ring.data + wire.position % WIRE_RING_SIZE;
        uint32_t length = load_acquire((const uint32_t *)at);
        const struct wire_record *record = (const void *)(at + BPF_RINGBUF_HDR_SZ);

        if (length & BPF_RINGBUF_BUSY_BIT)
            return false;
        if (until - (uint32_t)wire.position > READ_AHEAD + 2 * CACHE_LINE) {
            __builtin_prefetch(at + READ_AHEAD);
            __builtin_prefetch(at + READ_AHEAD + CACHE_LINE);
        }
        if (unlikely(record->kind == WIRE_RECORD_ROUTE))
            learn_route(record, (const uint8_t *)(record + 1));
        else
            wire_deliver(record, (const uint8_t *)(record + 1));
        store_release(&wire.position, wire.position + BPF_RINGBUF_HDR_SZ + length);
        if (unlikely(wire.position - wire.published >= PUBLISH_EVERY))
            store_release(wire.ring.consumer, wire.published = wire.position);
    }
    return true;
}

/* `until` was read before the queues are, so no record overtakes a frame that is in one. */
static void pump(uint64_t until)
{
    for (unsigned i = 0; i < wire.queue_count; i++)
        queue_pump(&wire.queues[i]);
    wire_pump_ring((uint32_t)until);
    for (struct wire_tap *tap; (tap = wire.to_flush);) {
        wire.to_flush = tap->next_flush;
        tap->flush_due = false;
        tap->ops->flush(tap);
    }
}

void wire_pump(void)
{
    if (!load_acquire(&wire.shared))
        return;

    uint64_t until = load_acquire(wire.ring.producer);
    for (int spins = 0;; spins++) {
        bool due = load_acquire(&wire.position) < until;
        for (unsigned i = 0; i < wire.queue_count; i++)
            due |= queue_poll(&wire.queues[i]);
        if (!due)
            return;

        /* Whoever has the lock is doing our work. */
        if (!load_relaxed(&wire_lock.state) || spins == SPINS_BEFORE_WAITING)
            break;
        cpu_relax();
    }
    lock_take(&wire_lock);
    pump(until);
    lock_release(&wire_lock);
}
