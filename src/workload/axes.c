#include <stdio.h>
#include <stdlib.h>
#include <sys/select.h>

#include "base/text.h"
#include "workload/workload.h"

#define DATAGRAM_MOST 65507

struct axes axes = {.size = 64,
                    .connections = 1,
                    .threads = 1,
                    .warm = 100,
                    .time = 500,
                    .port = 11111,
                    .address = "127.0.0.1"};

static const struct axis {
    const char *name;
    uint64_t *value;
    const char *words; /* NULL for a number */
    uint64_t least, most;
    const char *help;
} table[] = {
    {"test", &axes.test, "pingpong stream connect file pipe", 0, 0, "the work"},
    {"protocol", &axes.protocol, "tcp udp unix ring", 0, 0, "what carries it"},
    {"wait", &axes.wait, "block spin poll select epoll edge", 0, 0, "how both ends wait"},
    {"send", &axes.send, "send writev mmsg sendfile splice", 0, 0, "how both ends send"},
    {"size", &axes.size, NULL, 1, 1 << 28, "bytes in a message"},
    {"read", &axes.read, NULL, 0, 1 << 28, "bytes asked for in a read; 0 for the size"},
    {"connections", &axes.connections, NULL, 1, 25000, "busy connections"},
    {"idle", &axes.idle, NULL, 0, 25000, "idle connections in the same wait sets"},
    {"threads", &axes.threads, NULL, 1, 256, "threads at each end, sharing the connections out"},
    {"gap", &axes.gap, NULL, 0, 10000000, "microseconds before each message"},
    {"warm", &axes.warm, NULL, 1, 60000, "milliseconds before measuring"},
    {"time", &axes.time, NULL, 1, 600000, "milliseconds of measuring"},
    {"pin", &axes.pin, "apart together none", 0, 0, "the ends' cores"},
    {"role", &axes.role, "both server client", 0, 0, "the end that this process is"},
    {"port", &axes.port, NULL, 1, 15000, "the server's first port"},
};

[[noreturn]] static void list_axes(FILE *out, int status)
{
    for (const struct axis *axis = table; axis < table + COUNT_OF(table); axis++)
        if (axis->words)
            fprintf(out, "  %s=WORD: %s (%s)\n", axis->name, axis->help, axis->words);
        else
            fprintf(out, "  %s=%lu..%lu: %s\n", axis->name, axis->least, axis->most, axis->help);
    fputs("  address=IP: the server's address\n", out);
    exit(status);
}

static bool read_axis(const char *word)
{
    struct text value = text_of(word), name = text_cut(&value, '=');

    if (value.at && text_is(name, "address"))
        return (axes.address = value.at);
    for (const struct axis *axis = table; value.at && axis < table + COUNT_OF(table); axis++) {
        if (!text_is(name, axis->name))
            continue;
        if (!axis->words)
            return text_number(value, axis->most, axis->value) && *axis->value >= axis->least;
        int place = text_find(value, axis->words);
        *axis->value = place;
        return place >= 0;
    }
    return false;
}

static const char *conflict(void)
{
    if (axes.threads > axes.connections)
        return "each thread needs a connection";
    if (axes.wait == WAIT_SELECT &&
        axes.connections + axes.idle + 4 * axes.threads > FD_SETSIZE - 16)
        return "select cannot watch so many connections";
    if (axes.protocol == PROTOCOL_UDP && (axes.size > DATAGRAM_MOST || axes.read < axes.size))
        return "a datagram holds at most 65507 bytes, and is read whole";
    if (axes.protocol >= PROTOCOL_UNIX && axes.role != ROLE_BOTH)
        return "unix and ring need role=both";
    if (axes.protocol == PROTOCOL_RING &&
        (axes.connections + axes.idle > 1 || axes.wait > WAIT_SPIN || axes.send != SEND_SEND))
        return "the ring is one connection, with its own way to send and wait";
    if (axes.test == TEST_CONNECT && axes.protocol != PROTOCOL_TCP)
        return "test=connect needs protocol=tcp";
    if (axes.test >= TEST_CONNECT && (axes.wait != WAIT_BLOCK || axes.threads > 1))
        return "this test is one thread that blocks";
    if (axes.test == TEST_PIPE && axes.size > 65536)
        return "a pipe holds 65536 bytes";
    return NULL;
}

void axes_read(int count, char **words)
{
    for (int i = 0; i < count; i++) {
        if (text_is(text_of(words[i]), "help"))
            list_axes(stdout, EXIT_SUCCESS);
        if (!read_axis(words[i])) {
            fprintf(stderr, "shunt: \"%.80s\" is not one of these:\n", words[i]);
            list_axes(stderr, 2);
        }
    }
    if (!axes.read)
        axes.read = axes.size;
    if (conflict())
        errx(2, "%s", conflict());
}
