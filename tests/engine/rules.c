/* One engine against scripted segments: a case for each rule. */
#include "sim.h"

#define MSS 1448
#define OUR_SEQ 5000
#define PEER_SEQ 90000

static const uint8_t zeros[65536];
static struct tcp *tcp;
static uint64_t now = SECOND;
static struct segment sent[64];
static unsigned sent_count;

static bool record(void *context, struct tcp_packet *packet)
{
    (void)context;
    CHECK(sent_count < COUNT_OF(sent));
    CHECK(segment_parse(packet->header, packet->header_size, &sent[sent_count]));
    sent[sent_count++].size = packet->size;
    return true;
}

/* Returns how many packets left. */
static unsigned output(void)
{
    sent_count = 0;
    tcp_output(tcp, now, record, NULL);
    engine_check(tcp);
    return sent_count;
}

static uint64_t await_deadline(void)
{
    uint64_t waited = tcp_deadline(tcp) - now;
    now += waited;
    return waited;
}

/* `seq` and `ack` count from the start of each stream. */
static unsigned input(struct segment segment)
{
    segment.seq += PEER_SEQ;
    segment.ack += OUR_SEQ;
    segment.flags |= SEGMENT_ACK;
    segment.window = segment.window ? segment.window - 1 : 500;
    segment.payload = zeros;
    segment.stamped = segment.stamp;
    tcp_input(tcp, &segment, now);
    return output();
}

#define INPUT(...) input((struct segment){__VA_ARGS__})
#define SHUT 1 /* as a window */

static unsigned write_bytes(size_t size)
{
    tcp_write(tcp, zeros, size, now);
    return output();
}

static void begin(void)
{
    struct tcp_start start = usual_start();

    tcp = engine_new(&start, now);
    tcp->options.burst_limit = 0;
    CHECK_EQ(output(), 1);
    tcp->receive.quick_acks = 0;
}

TEST(only_an_exact_reset_counts)
{
    begin();
    CHECK_EQ(INPUT(.seq = 1 << 30, .flags = SEGMENT_RST), 0);
    CHECK_EQ(INPUT(.seq = 7, .flags = SEGMENT_RST), 1);
    CHECK_EQ(INPUT(.seq = 8, .flags = SEGMENT_RST), 0);
    CHECK_EQ(tcp->verdict, TCP_RUNNING);
    INPUT(.flags = SEGMENT_RST);
    CHECK_EQ(tcp->verdict, TCP_UNUSUAL);
}

static const struct {
    const char *name;
    struct segment segment;
} strays[] = {
    {"syn", {.flags = SEGMENT_SYN, .size = 5}},
    {"ack_of_unsent_data", {.ack = 1, .size = 5}},
    {"ancient_ack", {.ack = -100000, .size = 5}},
    {"beyond_the_window", {.seq = 1 << 21, .size = 5}},
    {"fin_beyond_the_window", {.seq = 1 << 21, .flags = SEGMENT_FIN}},
    {"old_timestamp", {.stamp = 990, .size = 5}},
    {"keepalive", {.seq = -1}},
};

TEST_EACH(stray_segment_draws_only_an_ack, strays)
{
    begin();
    CHECK_EQ(INPUT(.stamp = 1000), 0);
    CHECK_EQ(input(row->segment), 1);
    CHECK_EQ(sent[0].ack, PEER_SEQ);
    CHECK_EQ(sent[0].echo, 1000);
    CHECK_EQ(tcp_queued(&tcp->receive.queue), 0);
    CHECK_EQ(tcp->verdict, TCP_RUNNING);
}

TEST(fin_is_left_unacknowledged_for_the_kernel)
{
    begin();
    CHECK_EQ(INPUT(.flags = SEGMENT_FIN, .size = 10), 0);
    CHECK_EQ(tcp->verdict, TCP_UNUSUAL);
    CHECK_EQ(tcp_queued(&tcp->receive.queue), 0);
}

TEST(holes_and_duplicates_are_reported_at_once)
{
    begin();
    CHECK_EQ(INPUT(.seq = 100, .size = 50), 1);
    CHECK_EQ(INPUT(.seq = 300, .size = 50), 1);
    CHECK_EQ(sent[0].sack_count, 2);
    CHECK_EQ(sent[0].sacks[0].start, PEER_SEQ + 300);
    CHECK_EQ(INPUT(.seq = 110, .size = 10), 1);
    CHECK_EQ(sent[0].sacks[0].end, PEER_SEQ + 120);
    CHECK_EQ(sent[0].sacks[1].end, PEER_SEQ + 150);
    CHECK_EQ(INPUT(.size = 300), 1);
    CHECK_EQ(sent[0].ack, PEER_SEQ + 350);
    CHECK_EQ(sent[0].sack_count, 0);
}

TEST(an_answer_carries_the_ack)
{
    begin();
    write_bytes(10);
    CHECK_EQ(INPUT(.ack = 10, .size = 20), 0);
    now += 500 * MICROSECOND;
    CHECK_EQ(output(), 0);
    CHECK_EQ(write_bytes(10), 1);
    CHECK_EQ(sent[0].ack, PEER_SEQ + 20);
    CHECK_EQ(INPUT(.seq = 20, .ack = 20, .size = 20), 0);
    CHECK_EQ(await_deadline(), MILLISECOND);
    CHECK_EQ(output(), 1);
    CHECK_EQ(tcp_deadline(tcp), FOREVER);
}

TEST(nagle_holds_a_second_short_segment)
{
    begin();
    CHECK_EQ(write_bytes(10), 1);
    CHECK_EQ(write_bytes(10), 0);
    CHECK_EQ(write_bytes(10), 0);
    CHECK_EQ(INPUT(.ack = 10), 1);
    CHECK_EQ(sent[0].size, 20);
    tcp->options.no_delay = true;
    CHECK_EQ(write_bytes(10), 1);
}

TEST(cork_holds_a_short_segment_for_200_ms)
{
    begin();
    tcp->options.cork = true;
    CHECK_EQ(write_bytes(MSS + 10), 1);
    CHECK_EQ(INPUT(.ack = MSS), 0);
    CHECK_EQ(await_deadline(), 200 * MILLISECOND);
    CHECK_EQ(output(), 1);
    CHECK_EQ(sent[0].size, 10);
}

/* Sends large packets, each acknowledged but the last, and returns how much was written. */
static uint32_t stream_out(uint32_t least)
{
    uint32_t written = 0;

    tcp->options.no_delay = false;
    tcp->options.burst_limit = 45 * MSS;
    tcp->cubic.window = tcp->cubic.threshold = 1 << 19;
    tcp->recovery.min_rtt = MICROSECOND;
    for (; written <= least; written += 45 * MSS) {
        INPUT(.ack = written, .window = 60000);
        CHECK_EQ(write_bytes(45 * MSS), 1);
    }
    return written;
}

TEST(the_rest_of_a_large_write_waits_only_in_a_long_stream)
{
    begin();
    uint32_t written = stream_out(1 << 20);
    CHECK_EQ(write_bytes(2 * MSS), 0);
    CHECK_EQ(write_bytes(44 * MSS), 1);
    CHECK_EQ(sent[0].size, 45 * MSS);
    CHECK_EQ(await_deadline(), 50 * MICROSECOND);
    CHECK_EQ(output(), 1);

    INPUT(.ack = written, .size = 1, .window = 60000);
    CHECK_EQ(write_bytes(45 * MSS), 1);
    CHECK_EQ(write_bytes(2 * MSS), 1);
}

TEST(the_ring_follows_what_is_unacknowledged)
{
    begin();
    stream_out(1 << 20);
    CHECK_LE(tcp->send.queue.size, 1 << 17);
    for (int i = 0; i < 8; i++)
        write_bytes(45 * MSS);
    CHECK_EQ(tcp->send.queue.size, 1 << 20);
}

TEST(timeouts_back_off_until_the_stall_limit)
{
    begin();
    tcp->options.stall_limit = SECOND;
    write_bytes(10);
    for (uint64_t rto = 220 * MILLISECOND; rto < 500 * MILLISECOND; rto *= 2) {
        CHECK_EQ(await_deadline(), rto);
        CHECK_EQ(output(), 1);
        CHECK_EQ(sent[0].seq, OUR_SEQ);
        CHECK_EQ(tcp->verdict, TCP_RUNNING);
    }
    CHECK_EQ(await_deadline(), 340 * MILLISECOND);
    output();
    CHECK_EQ(tcp->verdict, TCP_STALLED);
}

TEST(silence_reaches_the_idle_limit)
{
    begin();
    tcp->options.idle_limit = SECOND;
    CHECK_EQ(await_deadline(), SECOND);
    output();
    CHECK_EQ(tcp->verdict, TCP_IDLE);
}

TEST(a_lost_tail_is_probed_before_the_timeout)
{
    begin();
    CHECK_EQ(write_bytes(4 * MSS), 4);
    CHECK_EQ(await_deadline(), 42 * MILLISECOND);
    CHECK_EQ(output(), 1);
    CHECK_EQ(sent[0].seq, OUR_SEQ + 3 * MSS);
    now += 20 * MILLISECOND;
    CHECK_EQ(INPUT(.sack_count = 1, .sacks = {{OUR_SEQ + 3 * MSS, OUR_SEQ + 4 * MSS}}), 3);
    CHECK_EQ(sent[0].seq, OUR_SEQ);
    CHECK_EQ(tcp->cubic.window, 7 * MSS);
    CHECK_EQ(tcp->counters.timeouts, 0);
}

TEST(a_needless_retransmission_is_undone)
{
    begin();
    write_bytes(4 * MSS);
    now += 20 * MILLISECOND;
    CHECK_EQ(INPUT(.sack_count = 1, .sacks = {{OUR_SEQ + MSS, OUR_SEQ + 4 * MSS}}), 1);
    INPUT(.ack = 4 * MSS);
    CHECK_EQ(tcp->cubic.window, 7 * MSS);
    INPUT(.ack = 4 * MSS, .sack_count = 1, .sacks = {{OUR_SEQ, OUR_SEQ + MSS}});
    CHECK_EQ(tcp->cubic.window, 10 * MSS);
}

TEST(bytes_that_the_peer_took_back_are_sent_again)
{
    begin();
    write_bytes(4 * MSS);
    now += 20 * MILLISECOND;
    INPUT(.sack_count = 1, .sacks = {{OUR_SEQ + MSS, OUR_SEQ + 4 * MSS}});
    now += 20 * MILLISECOND;
    CHECK_EQ(INPUT(.ack = MSS), 3);
    CHECK_EQ(sent[0].seq, OUR_SEQ + MSS);
}

TEST(a_shut_window_is_probed)
{
    begin();
    INPUT(.window = SHUT);
    CHECK_EQ(write_bytes(10), 0);
    CHECK_EQ(await_deadline(), 220 * MILLISECOND);
    CHECK_EQ(output(), 1);
    CHECK_EQ(sent[0].seq, OUR_SEQ - 1);
    CHECK_EQ(INPUT(.window = SHUT), 0);
    CHECK_EQ(tcp_deadline(tcp) - now, 440 * MILLISECOND);
    CHECK_EQ(INPUT(.ack = 0), 1);
    CHECK_EQ(sent[0].size, 10);
}

TEST(a_smaller_mss_applies_to_retransmissions)
{
    begin();
    write_bytes(MSS);
    tcp->terms.mss = 1000;
    await_deadline();
    CHECK_EQ(output(), 1);
    CHECK_EQ(sent[0].size, 1000);
}
