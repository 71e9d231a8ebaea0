/* Hostile segments: near enough to the truth to get in, then damaged. They may break the stream,
 * but not the engine's books or its memory. */
#include "sim.h"

static uint64_t state;

static uint32_t near(uint64_t position)
{
    static const uint64_t spreads[] = {1, 1, 4, 3000, 3000, 100000, UINT64_C(1) << 32};
    uint64_t spread = spreads[random_below(&state, COUNT_OF(spreads))];
    return position + random_below(&state, spread) - spread / 4;
}

static bool inspect(void *context, struct tcp_packet *packet)
{
    const struct tcp *tcp = context;
    struct segment segment;

    CHECK(segment_parse(packet->header, packet->header_size, &segment));
    CHECK_EQ(packet->payload[0].iov_len + packet->payload[1].iov_len, packet->size);
    if (packet->size)
        CHECK_LE((uint64_t)(segment.seq - (uint32_t)tcp->send.queue.head) + packet->size,
                 tcp_queued(&tcp->send.queue));
    return random_below(&state, 50);
}

static void feed(struct tcp *tcp, uint64_t now, bool crumbs)
{
    uint64_t flying = tcp->send.next - tcp->send.queue.head;
    struct segment segment = {
        .seq = crumbs ? tcp->receive.queue.tail + 1 + random_below(&state, 60000)
                      : near(tcp->receive.queue.tail),
        .ack = crumbs ? tcp->send.queue.head : near(tcp->send.queue.head),
        .window = random_below(&state, 8) ? near(2000) : 0,
        .flags = random_below(&state, 50) ? SEGMENT_ACK : random_below(&state, 256),
        .stamped = !crumbs && random_below(&state, 2),
        .stamp = near(tcp->receive.recent),
        .echo = near(tcp_stamp(&tcp->terms, now)),
        .sack_count = random_below(&state, TCP_SACKS_MAX),
    };
    for (int i = 0; i < segment.sack_count; i++) {
        segment.sacks[i].start = near(tcp->send.queue.head + random_below(&state, flying));
        segment.sacks[i].end = crumbs ? segment.sacks[i].start + 1 : near(segment.sacks[i].start);
    }
    uint8_t header[TCP_HEADER_MAX];
    size_t header_size = segment_build(&segment, header);
    size_t size = header_size + random_below(&state, crumbs ? 3 : 3000);
    while (!random_below(&state, 8))
        header[random_below(&state, header_size)] = random_below(&state, 256);
    if (!random_below(&state, 30))
        size = random_below(&state, header_size);

    /* An allocation of the exact size lets the sanitizer see any read past the end. */
    uint8_t *bytes = calloc(size + !size, 1);
    CHECK(bytes);
    memcpy(bytes, header, min_u64(size, header_size));
    if (segment_parse(bytes, size, &segment))
        tcp_input(tcp, &segment, now);
    free(bytes);
}

TEST(hostile_segments_break_nothing)
{
    static const char zeros[20000];
    uint32_t most_flights = 0, most_islands = 0;

    for (uint64_t seed = 1; seed <= 100; seed++) {
        struct tcp_start start = usual_start();
        uint64_t now = SECOND;
        bool crumbs = seed % 10 == 0; /* tiny ranges, to fill the tables */

        state = seed;
        start.send_seq = near(0);
        start.send_size = start.receive_size = 65536;
        start.queued = start.sent = random_below(&state, 60000);
        struct tcp *tcp = engine_new(&start, now);
        for (int step = 0; step < 4000; step++) {
            now += random_below(&state, random_below(&state, 500) || crumbs ? 100000 : SECOND);
            feed(tcp, now, crumbs);
            if (!random_below(&state, 4))
                tcp_write(tcp, zeros, min_u64(random_below(&state, sizeof zeros), tcp_room(tcp)),
                          now);
            if (!random_below(&state, 20))
                tcp_consume(tcp, random_below(&state, tcp_queued(&tcp->receive.queue) + 1));
            if (random_below(&state, 2))
                tcp_output(tcp, now, inspect, tcp);
            engine_check(tcp);
            most_flights = max_u64(most_flights, tcp->send.last - tcp->send.first);
            most_islands = max_u64(most_islands, tcp->receive.island_count);
        }
        free(tcp);
    }
    CHECK_GE(most_flights, TCP_FLIGHTS_MAX - 1);
    CHECK_EQ(most_islands, TCP_ISLANDS_MAX);
}
