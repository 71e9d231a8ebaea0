/* AF_INET_SDP sockets are TCP sockets, with either family in their addresses. */
#include <fcntl.h>

#include "support/net.h"
#include "support/path.h"

static const struct {
    const char *name, *host;
    int family, address_family;
} families[] = {
    {"ipv4", "127.0.0.1", 27, AF_INET},
    {"ipv4_sdp_address", "127.0.0.1", 27, 27},
    {"ipv6", "::1", 28, AF_INET6},
    {"ipv6_sdp_address", "::1", 28, 28},
    {"ipv6_address_on_27", "::1", 27, AF_INET6},
    {"ipv4_address_on_28", "127.0.0.1", 28, AF_INET},
};

TEST_EACH(sdp_stream_is_promoted, families)
{
    struct endpoint server = endpoint(row->host, 5000);
    int listener = OK(socket(row->family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    int client = OK(socket(row->family, SOCK_STREAM, IPPROTO_TCP));

    server.any.sa_family = (sa_family_t)row->address_family;
    set_option(listener, SOL_SOCKET, SO_RCVBUF, 50000);
    OK(bind(listener, &server.any, server.size));
    CHECK_EQ(get_option(listener, SOL_SOCKET, SO_RCVBUF), 100000);
    CHECK_EQ(fcntl(listener, F_GETFD), FD_CLOEXEC);
    OK(listen(listener, 1));
    OK(connect(client, &server.any, server.size));
    promote_pair(client, OK(accept(listener, NULL, NULL)));
    CHECK_FAST_SENT(client, 1);
}

TEST(other_sockets_get_the_kernels_errors)
{
    struct endpoint server = endpoint("127.0.0.1", 5000);

    server.any.sa_family = 27;
    CHECK_ERRNO(bind(OK(socket(AF_INET, SOCK_STREAM, 0)), &server.any, server.size), EAFNOSUPPORT);
    CHECK_ERRNO(socket(27, SOCK_DGRAM, 0), EAFNOSUPPORT);
    server.any.sa_family = AF_UNIX;
    CHECK_ERRNO(connect(OK(socket(27, SOCK_STREAM, 0)), &server.any, server.size), EAFNOSUPPORT);
}
