#include "cli/watch/words.h"

#include <arpa/inet.h>
#include <stdio.h>

struct words ip_words(const struct in6_addr *ip)
{
    struct words words;
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(ip);

    inet_ntop(ipv4 ? AF_INET : AF_INET6, &ip->s6_addr[ipv4 ? 12 : 0], words.text, sizeof words);
    return words;
}

struct words address_words(const struct address *address)
{
    struct words words = ip_words(&address->ip);
    char ip[INET6_ADDRSTRLEN], port[8] = "*";
    bool any = !strcmp(words.text, "::") || !strcmp(words.text, "0.0.0.0");

    snprintf(ip, sizeof ip, "%.45s", any ? "*" : words.text);
    if (address->port)
        snprintf(port, sizeof port, "%u", address->port);
    snprintf(words.text, sizeof words, strchr(ip, ':') ? "[%s]:%s" : "%s:%s", ip, port);
    return words;
}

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
