#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

TEST_ENDS(close_delivers_to_a_slow_reader)
{
    int fd = ends_promoted();
    if (is_client()) {
        send_pattern(fd, 0, 1 << 20);
        OK(close(fd));
        return;
    }
    for (int piece = 0; piece < 16; piece++) {
        sleep_ms(3);
        recv_pattern(fd, (uint64_t)piece << 16, 1 << 16);
    }
    recv_end_of_stream(fd);
}

TEST(close_of_an_idle_connection_ends_the_stream)
{
    struct pair pair = promoted_pair();
    OK(close(pair.client));
    recv_end_of_stream(pair.server);
}
