/* The syntax of rule files: libvma.conf's and libsdp.conf's, with Shunt's path names and IPv6.
 *
 *     application-id PROGRAM [ID]
 *     use PATHS tcp_server|tcp_client|udp_receiver|udp_sender|udp_connect PLACE[:PLACE]
 *     use PATHS server|listen|client|connect PROGRAM PLACE
 *     log [destination stderr|syslog|file NAME] [min-level 1..9]
 */
#pragma once

#include "base/address.h"
#include "base/text.h"

#define RULE_FILE_MOST ((size_t)1 << 20)
#define RULE_ANY_PATH (~0U)

enum role {
    ROLE_TCP_SERVER = 1 << 0, /* accepted */
    ROLE_TCP_CLIENT = 1 << 1,
    ROLE_UDP_RECEIVER = 1 << 2, /* for multicast, the local address is the group */
    ROLE_UDP_SENDER = 1 << 3,
    ROLE_UDP_CONNECT = 1 << 4, /* added to either UDP role when the socket is connected */
    ROLE_SDP = 1 << 5,         /* added to either TCP role for an AF_INET_SDP socket */
};

/* The names of the roles, in the order of their bits. */
#define ROLE_NAMES "tcp_server tcp_client udp_receiver udp_sender udp_connect"

/* A network and a range of ports. */
struct place {
    struct in6_addr ip;
    uint16_t prefix, low, high;
};

struct rule {
    enum role role;
    unsigned paths;
    bool sdp; /* it is `use sdp` or `use both` */
    struct place local, remote;
};

struct rule_reader {
    void (*take)(struct rule_reader *reader, const struct rule *rule);
    void (*refuse)(struct rule_reader *reader, const char *cause);

    /* What the two calls are about. Line 0 is the whole file. */
    const char *file;
    unsigned line;
    struct text program, id; /* patterns */
};

/* Calls take() for each rule, and refuse() for each bad line. */
void rules_parse(struct rule_reader *reader, struct text file);

bool place_holds(const struct place *place, const struct address *address);

/* `*` stands for any text and `?` for one character. Letter case is ignored. */
bool pattern_matches(struct text pattern, const char *name);
