#include "sim.h"

#include "support/net.h"

#define TIME_LIMIT (36000 * SECOND)
#define CALL_MAX (256 * 1024)

struct parcel {
    struct parcel *next;
    struct host *to;
    uint64_t arrives;
    size_t size;
    uint8_t bytes[];
};

uint64_t random_below(uint64_t *state, uint64_t limit)
{
    *state = *state * UINT64_C(6364136223846793005) + 1442695040888963407;
    return limit ? ((*state >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> 16) % limit : 0;
}

struct tcp_start usual_start(void)
{
    return (struct tcp_start){
        .terms = {1000, 2000, .mss = 1448, .send_scale = 7, .receive_scale = 7, .stamps = true},
        .send_size = 1 << 20,
        .receive_size = 1 << 20,
        .send_seq = 5000,
        .receive_seq = 90000,
        .send_window = 65536,
        .receive_window = 65536,
        .congestion_window = 14480,
        .threshold = UINT32_MAX,
        .srtt = 20 * MILLISECOND,
        .rtt_variance = 10 * MILLISECOND,
    };
}

struct tcp *engine_new(const struct tcp_start *start, uint64_t now)
{
    struct tcp *tcp = malloc(TCP_STATE_SIZE + start->send_size + start->receive_size);

    CHECK(tcp);
    memset(tcp, 0, sizeof *tcp);
    tcp_init(tcp, start, now);
    tcp->options = (struct tcp_options){
        .send_limit = UINT32_MAX,
        .receive_limit = UINT32_MAX,
        .unsent_limit = UINT32_MAX,
        .burst_limit = 65000,
        .stall_limit = FOREVER,
        .idle_limit = FOREVER,
    };
    return tcp;
}

void engine_check(const struct tcp *tcp)
{
    const struct tcp_sender *send = &tcp->send;
    const struct tcp_receiver *receive = &tcp->receive;
    uint64_t at = send->queue.head, sacked = 0, lost = 0;

    CHECK(send->first <= send->last && send->last <= TCP_FLIGHTS_MAX);
    for (uint32_t i = send->first; i < send->last; i++) {
        const struct tcp_flight *flight = &tcp->flights[i];
        CHECK(flight->start == at && flight->size && !(flight->sacked && flight->lost));
        at += flight->size;
        sacked += flight->sacked * flight->size;
        lost += flight->lost * flight->size;
    }
    CHECK(at == send->next && sacked == send->sacked && lost == send->lost);
    CHECK(send->next == send->high && send->high <= send->queue.tail);
    CHECK(send->next == send->queue.head || send->timer_at != FOREVER);
    CHECK_LE(tcp_queued(&send->queue), send->queue.size);
    CHECK_GE(tcp->cubic.window, tcp->terms.mss);

    at = receive->queue.tail;
    for (uint32_t i = 0; i < receive->island_count; i++) {
        CHECK(tcp->islands[i].start > at && tcp->islands[i].end > tcp->islands[i].start);
        at = tcp->islands[i].end;
    }
    CHECK(at <= receive->high_edge);
    CHECK_LE(receive->high_edge - receive->queue.head, receive->queue.size);
}

void sim_init(struct sim *sim, uint64_t seed, const struct tcp_start *start)
{
    struct tcp_start mirror = *start;

    mirror.send_seq = start->receive_seq;
    mirror.receive_seq = start->send_seq;
    mirror.terms.stamp_offset = ~start->terms.stamp_offset;
    *sim = (struct sim){.seed = seed, .random = seed, .now = SECOND};
    for (int i = 0; i < 2; i++)
        sim->hosts[i] = (struct host){sim, engine_new(i ? &mirror : start, sim->now),
                                      .write_max = CALL_MAX, .read_max = CALL_MAX};
}

static bool chance(struct sim *sim, unsigned of_a_thousand)
{
    return random_below(&sim->random, 1000) < of_a_thousand;
}

static void post(struct host *from, const uint8_t *bytes, size_t size)
{
    struct sim *sim = from->sim;
    const struct network *network = &sim->network;
    uint64_t leaves = max_u64(sim->now, from->link_free_at);

    if (network->bytes_per_second) {
        if ((leaves - sim->now) * network->bytes_per_second / SECOND > network->queue)
            return;
        leaves = from->link_free_at = leaves + size * SECOND / network->bytes_per_second;
    }
    if (chance(sim, network->loss) ||
        (leaves >= network->down_from && leaves < network->down_until))
        return;
    from->last_arrival = max_u64(
        from->last_arrival, leaves + network->delay + random_below(&sim->random, network->jitter));

    struct parcel *parcel = malloc(sizeof *parcel + size), **place = &sim->parcels;
    CHECK(parcel);
    *parcel = (struct parcel){NULL, &sim->hosts[from == sim->hosts], from->last_arrival, size};
    memcpy(parcel->bytes, bytes, size);
    if (chance(sim, network->reorder))
        parcel->arrives += random_below(&sim->random, network->delay);
    while (*place && (*place)->arrives <= parcel->arrives)
        place = &(*place)->next;
    parcel->next = *place;
    *place = parcel;
}

/* The device: it cuts a burst into segments. */
static bool emit(void *context, struct tcp_packet *packet)
{
    static uint8_t payload[65536], bytes[TCP_HEADER_MAX + 65536];
    struct host *host = context;
    struct segment segment;
    uint32_t done = 0;

    if (chance(host->sim, host->sim->network.refuse))
        return false;
    CHECK(segment_parse(packet->header, packet->header_size, &segment));
    CHECK_LE(packet->size, max_u64(host->tcp->options.burst_limit, packet->mss));
    memcpy(mempcpy(payload, packet->payload[0].iov_base, packet->payload[0].iov_len),
           packet->payload[1].iov_base, packet->payload[1].iov_len);
    do {
        size_t header = segment_build(&segment, bytes);
        uint32_t size = min_u64(packet->mss, packet->size - done);
        memcpy(bytes + header, payload + done, size);
        do
            post(host, bytes, header + size);
        while (chance(host->sim, host->sim->network.copy));
        segment.seq += size;
        done += size;
    } while (done < packet->size);
    return true;
}

static void run_program(struct host *host)
{
    static char buffer[CALL_MAX];
    struct sim *sim = host->sim;
    struct tcp *tcp = host->tcp;

    while (tcp_queued(&tcp->receive.queue) && sim->now >= host->resume_at) {
        struct iovec spans[2];
        size_t size = min_u64(tcp_queued(&tcp->receive.queue),
                              1 + random_below(&sim->random, host->read_max));
        tcp_spans(tcp, &tcp->receive.queue, tcp->receive.queue.head, size, spans);
        pattern_check(spans[0].iov_base, host->read, spans[0].iov_len);
        pattern_check(spans[1].iov_base, host->read + spans[0].iov_len, spans[1].iov_len);
        tcp_consume(tcp, size);
        host->read += size;
        host->resume_at = sim->now + random_below(&sim->random, host->pause_max);
    }
    tcp_output(tcp, sim->now, emit, host);
    while (host->written < host->to_send && tcp_writable(tcp)) {
        size_t size = min_u64(min_u64(host->to_send - host->written, tcp_room(tcp)),
                              1 + random_below(&sim->random, host->write_max));
        pattern_fill(buffer, host->written, size);
        tcp_write(tcp, buffer, size, sim->now);
        host->written += size;
        tcp_output(tcp, sim->now, emit, host);
    }
    engine_check(tcp);
    CHECK_EQ(tcp->verdict, TCP_RUNNING);
}

static bool finished(const struct host *sender, const struct host *receiver)
{
    return receiver->read == sender->to_send && !tcp_queued(&sender->tcp->send.queue);
}

uint64_t sim_run(struct sim *sim)
{
    struct host *hosts = sim->hosts;
    uint64_t began = sim->now;

    for (;;) {
        while (sim->parcels && sim->parcels->arrives <= sim->now) {
            struct parcel *parcel = sim->parcels;
            struct segment segment;
            sim->parcels = parcel->next;
            CHECK(segment_parse(parcel->bytes, parcel->size, &segment));
            tcp_input(parcel->to->tcp, &segment, sim->now);
            free(parcel);
        }
        uint64_t next = FOREVER;
        for (struct host *host = hosts; host < hosts + 2; host++) {
            run_program(host);
            next = min_u64(next, tcp_deadline(host->tcp));
            if (tcp_queued(&host->tcp->receive.queue))
                next = min_u64(next, host->resume_at);
        }
        if (finished(hosts, hosts + 1) && finished(hosts + 1, hosts))
            return sim->now - began;
        if (sim->parcels)
            next = min_u64(next, sim->parcels->arrives);
        if (next <= sim->now || next - began > TIME_LIMIT)
            FAIL("seed %lu %s after %lu and %lu bytes", sim->seed,
                 next <= sim->now ? "spins" : "is stuck", hosts[0].read, hosts[1].read);
        sim->now = next;
    }
}

void sim_free(struct sim *sim)
{
    for (struct parcel *next; sim->parcels; sim->parcels = next) {
        next = sim->parcels->next;
        free(sim->parcels);
    }
    free(sim->hosts[0].tcp);
    free(sim->hosts[1].tcp);
}
