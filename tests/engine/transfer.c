/* Whole transfers through the simulator. Its time is exact, so rates can be asserted. */
#include "sim.h"

#define MEGABYTE (UINT64_C(1) << 20)
#define PICK(...)                                            \
    ({                                                       \
        const uint64_t choices_[] = {__VA_ARGS__};           \
        choices_[random_below(&random, COUNT_OF(choices_))]; \
    })

static void run_seed(uint64_t seed)
{
    uint64_t random = seed * 77;
    struct tcp_start start = usual_start();
    struct sim sim;

    start.terms.mss = PICK(88, 536, 1448, 1992, 8948);
    start.terms.stamps = PICK(0, 1, 1);
    start.terms.send_scale = start.terms.receive_scale = PICK(0, 2, 7, 10);
    start.terms.stamp_offset = PICK(0, UINT32_MAX - 1100, INT32_MAX - 1100);
    start.send_seq = PICK(1, UINT32_MAX - 9000, INT32_MAX - 9000);
    start.receive_seq = PICK(0, UINT32_MAX, UINT32_MAX - 70000);
    start.send_size = PICK(4096, 65536, MEGABYTE);
    start.receive_size = PICK(4096, 65536, MEGABYTE);
    start.send_window = start.receive_window = PICK(0, 1, 2048);
    sim_init(&sim, seed, &start);
    sim.network = (struct network){
        .delay = PICK(5 * MICROSECOND, MILLISECOND, 40 * MILLISECOND),
        .jitter = PICK(0, 20 * MICROSECOND, 5 * MILLISECOND),
        .loss = PICK(0, 10, 50, 200),
        .reorder = PICK(0, 0, 20, 300),
        .copy = PICK(0, 0, 50),
        .refuse = PICK(0, 0, 100),
        .bytes_per_second = PICK(0, MEGABYTE, 100 * MEGABYTE),
        .queue = PICK(20000, 200000),
        .down_from = sim.now + PICK(0, 10 * MILLISECOND),
        .down_until = sim.now + PICK(0, 0, 3 * SECOND),
    };
    for (struct host *host = sim.hosts; host < sim.hosts + 2; host++) {
        host->tcp->options.receive_limit = PICK(1, 3000, UINT32_MAX, UINT32_MAX);
        host->tcp->options.unsent_limit = PICK(1, 16384, UINT32_MAX, UINT32_MAX);
        host->tcp->options.burst_limit = PICK(0, 65000);
        host->tcp->options.no_delay = PICK(0, 1);
        host->tcp->options.cork = PICK(0, 0, 0, 1);
        host->write_max = PICK(100, 3000, 200000);
        host->read_max = PICK(100, 3000, 200000);
        host->pause_max = PICK(0, 0, MILLISECOND, SECOND);
        host->to_send = PICK(0, 1, 20000, 400000);
    }
    /* Through a window of a few bytes, a little is enough. */
    for (int i = 0; i < 2; i++)
        if (sim.hosts[!i].tcp->options.receive_limit == 1)
            sim.hosts[i].to_send = min_u64(sim.hosts[i].to_send, 2000);
    sim_run(&sim);
    sim_free(&sim);
}

/* ENGINE_SEEDS asks for a longer search. */
TEST(any_network_delivers_every_byte)
{
    const char *seeds = getenv("ENGINE_SEEDS");

    for (uint64_t seed = 1; seed <= (seeds ? strtoull(seeds, NULL, 10) : 600); seed++)
        run_seed(seed);
}

static uint64_t transfer(struct sim *sim, struct network network, uint64_t size)
{
    struct tcp_start start = usual_start();

    start.srtt = 2 * network.delay;
    sim_init(sim, 1, &start);
    sim->network = network;
    sim->hosts[0].to_send = size;
    return size * SECOND / sim_run(sim);
}

TEST(fills_a_narrow_link_without_timeouts)
{
    struct network link = {10 * MILLISECOND, .bytes_per_second = 5 * MEGABYTE, .queue = 100000};
    struct sim sim;

    CHECK_GE(transfer(&sim, link, 30 * MEGABYTE), link.bytes_per_second * 9 / 10);
    CHECK_EQ(sim.hosts[0].tcp->counters.timeouts, 0);
    CHECK_LE(sim.hosts[0].tcp->counters.retransmissions, 30 * MEGABYTE / 1448 / 50);
    sim_free(&sim);
}

/* Reno's law gives 1.22 segments a round trip over the root of the loss rate: 880 KB/s. */
TEST(keeps_to_the_rate_that_loss_allows)
{
    struct sim sim;
    uint64_t rate = transfer(&sim, (struct network){10 * MILLISECOND, .loss = 10}, 20 * MEGABYTE);

    CHECK_GE(rate, 700000);
    CHECK_LE(rate, 1300000);
    sim_free(&sim);
}

TEST(learns_that_reordering_is_not_loss)
{
    struct sim sim;

    transfer(&sim, (struct network){MILLISECOND, .reorder = 20}, 20 * MEGABYTE);
    CHECK_LE(sim.hosts[0].tcp->counters.retransmissions, 20 * MEGABYTE / 1448 / 500);
    sim_free(&sim);
}

TEST(acknowledges_a_fast_stream_in_large_steps)
{
    struct network link = {20 * MICROSECOND, .bytes_per_second = 1000 * MEGABYTE, .queue = 1 << 21};
    struct sim sim;

    CHECK_GE(transfer(&sim, link, 30 * MEGABYTE), link.bytes_per_second * 9 / 10);
    CHECK_GE(30 * MEGABYTE / sim.hosts[1].tcp->counters.acks_out, 60 * 1024);
    sim_free(&sim);
}

/* Ten segments doubled six times cover 630. */
TEST(coalescing_does_not_slow_the_start)
{
    struct network link = {10 * MILLISECOND, .bytes_per_second = 1000 * MEGABYTE, .queue = 1 << 21};
    struct sim sim;

    transfer(&sim, link, 600 * 1448);
    CHECK_LE(sim.now - SECOND, 7 * 2 * link.delay);
    sim_free(&sim);
}
