/* Links and keepers that fail in mid-stream. These change the guest, so they run one at a time. */
#include "common.h"

#include <signal.h>

#define SIZE (4096 * KIB)
#define PORT 7000

/* The stream is on loopback, and only RDMA needs this address. */
static void remove_address(void)
{
    if (is_client())
        shell("ip address del %s/24 dev eth0", getenv("LAB_ADDRESS"));
}

TEST_ENDS(alone_the_link_fails_in_mid_stream)
{
    int fd = ends_promoted();

    bool failed = exchange_pattern(fd, SIZE, remove_address);
    CHECK(trade(failed) || failed);
    CHECK_FAST_RECEIVED(fd, SIZE / 4);
    CHECK_GE(info_of(fd).received.kernel_bytes, SIZE / 8);
    if (is_client())
        shell("ip address add %s/24 dev eth0", getenv("LAB_ADDRESS"));
    meet();
    ends_promote(fd);
    ends_prove_fast(fd);
}

/* Nobody knows where the stream stands then, so it must not end cleanly. */
TEST_ENDS(last_a_keeper_that_is_killed_breaks_the_stream)
{
    int fd = ends_promoted();
    char buffer[1000];

    meet();
    if (is_client()) {
        send_pattern(fd, 0, 100);
        kill_keeper();
        expect_status(128 + SIGKILL);
        raise(SIGKILL);
    }
    await_other_gone();
    recv_pattern(fd, 0, 100);
    CHECK_ERRNO(read(fd, buffer, sizeof buffer), ECONNRESET);
}

static void drop_rdma_packets(void)
{
    if (is_first_guest())
        shell("tc filter add dev eth0 ingress u32 match ip protocol 17 0xff action drop");
}

static void drop_all_packets_for_a_while(void)
{
    if (is_first_guest())
        shell("tc filter add dev eth0 ingress matchall action drop; "
              "(sleep 4; tc filter del dev eth0 ingress) &");
}

static const struct outage {
    const char *name;
    void (*begin)(void);
} outages[] = {{"for_a_while", drop_all_packets_for_a_while}, {"for_good", drop_rdma_packets}};

TEST_EACH(guests_lose_their_link, outages)
{
    int fd = connect_guests(OK(socket(AF_INET, SOCK_STREAM, 0)), PORT + (int)(row - outages));
    long before = device_packets();

    promote(fd);
    exchange_pattern(fd, SIZE, row->begin);
    CHECK_GE(device_packets() - before, SIZE / 4 / 1024);
    CHECK_FAST_RECEIVED(fd, SIZE / 4);
    CHECK_GE(info_of(fd).received.kernel_bytes, 1);
    OK(shutdown(fd, SHUT_WR));
    recv_end_of_stream(fd);
}
