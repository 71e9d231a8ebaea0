#include "cli/watch/words.h"

#include <stdio.h>

struct words short_words(double number)
{
    static const char suffixes[] = "kMGTPE";
    struct words words;
    int scale = 0;

    for (; number >= 999.5 && suffixes[scale]; scale++)
        number /= 1000;
    int decimals = !scale || number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2;
    snprintf(words.text, sizeof words, "%.*f%.*s", decimals, number, scale > 0,
             &suffixes[scale ? scale - 1 : 0]);
    return words;
}

const char *protocol_name(const struct socket_reading *socket)
{
    return socket->stats.kind == STATS_TCP ? "tcp" : "udp";
}

const char *state_name(const struct socket_reading *socket)
{
    static const char *const names[] = {"unknown",    "established", "syn-sent",  "syn-recv",
                                        "fin-wait-1", "fin-wait-2",  "time-wait", "unconnected",
                                        "close-wait", "last-ack",    "listen",    "closing"};
    return names[socket->state < COUNT_OF(names) ? socket->state : 0];
}

const char *verdict_name(const struct process_reading *process)
{
    static const char *const names[] = {"pending", "clean", "unknown", "has-calls"};
    return names[process->stats.verdict];
}
