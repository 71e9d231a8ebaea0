/* Between two guests, under `shunt run` with no option. guest.sh has the rules for these ports. */
#include "common.h"

#define AF_INET_SDP 27

static const struct {
    const char *name;
    int family, port;
} askers[] = {
    {"family", AF_INET_SDP, 7100}, {"use_sdp", AF_INET, 7101}, {"use_both", AF_INET, 7102}};

TEST_EACH(sdp_is_asked_for, askers)
{
    int fd = connect_guests(OK(socket(row->family, SOCK_STREAM, 0)), row->port);
    long before = device_packets();

    promote(fd);
    exchange_pattern(fd, 1024 * KIB, NULL);
    CHECK_FAST_RECEIVED(fd, 256 * KIB);
    CHECK_GE(device_packets() - before, 256);
}

TEST(sdp_is_not_asked_for)
{
    int fd = connect_guests(OK(socket(AF_INET, SOCK_STREAM, 0)), 7103);

    CHECK(shunt_promote(fd, 3000) != 0);
    CHECK(strncmp(info_of(fd).reason, "rdma", 4) != 0);
    exchange_pattern(fd, 100 * KIB, NULL);
    CHECK_EQ(info_of(fd).received.fast_bytes, 0);
}
