/* stdio streams that were not made from a socket. */
#include "common.h"

#include <malloc.h>

/* Such a stream has no descriptor, and libc leaves that field of it as malloc gave it. */
TEST(closing_a_memory_stream_closes_no_socket)
{
    struct pair pair = promoted_pair();
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    CHECK(stream);
    size_t room = malloc_usable_size(stream);
    OK(fclose(stream));
    free(text);

    volatile int *litter = malloc(room);
    for (size_t i = 0; i < room / sizeof *litter; i++)
        litter[i] = pair.server;
    free((void *)litter);
    send_unread(pair.client, 0, UNREAD);
    OK(fclose(open_memstream(&text, &size)));
    free(text);
    recv_pattern(pair.server, 0, UNREAD);
    prove_fast(pair.client, pair.server);
}

TEST(stdio_stream_keeps_its_place_on_a_socket_put_under_it)
{
    struct pair pair = promoted_pair();
    FILE *stream = fopen("/dev/null", "w");
    char piece[10];
    CHECK(stream);
    OK(dup2(pair.client, fileno(stream)));
    for (uint64_t offset = 0; offset < 100; offset += 2 * sizeof piece) {
        pattern_fill(piece, offset, sizeof piece);
        CHECK_EQ(fwrite(piece, sizeof piece, 1, stream), 1);
        OK(fflush(stream));
        send_pattern(pair.client, offset + sizeof piece, sizeof piece);
    }
    recv_pattern(pair.server, 0, 100);
}
