#include "support/net.h"
#include "support/path.h"

/* How soon it retreats depends on the rate, so a loaded machine may take many runs. */
TEST(long_no_gain_from_a_stream_of_kernel_sends_gives_nagle_back)
{
    struct pair pair = tcp_pair();
    char piece[8];
    uint64_t sent = 0;

    WAIT_UNTIL((send_pattern(pair.client, 0, 100), recv_pattern(pair.server, 0, 100),
                !fast_expected() || info_of(pair.client).sent.fast_bytes));
    uint64_t began = clock_now();
    do {
        uint64_t from = sent;
        for (; sent - from < 512 * sizeof piece; sent += sizeof piece) {
            pattern_fill(piece, sent, sizeof piece);
            /* No path knows this flag. */
            CHECK_EQ(send(pair.client, piece, sizeof piece, MSG_BATCH), sizeof piece);
        }
        recv_pattern(pair.server, from, sent - from);
        CHECK_LE(clock_now() - began, PATIENCE_MS * MILLISECOND);
    } while (info_of(pair.client).path != SHUNT_PATH_KERNEL);

    if (fast_expected())
        await_reason(pair.client, "no-gain");
    CHECK_EQ(get_option(pair.client, IPPROTO_TCP, TCP_NODELAY), 0);
}
