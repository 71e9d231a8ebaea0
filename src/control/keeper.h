/* The keeper's protocol.
 *
 * The keeper listens on an abstract SOCK_SEQPACKET socket. Anyone may connect to that, so
 * `shunt run` puts a ticket in the environment: the socket's name, a secret that the program shows
 * and one that the keeper shows in return. After KEEPER_HELLO, each request is one message and
 * draws one reply, unless it is a notice. Either may carry descriptors. */
#pragma once

#include "base/settings.h"

#define KEEPER_VERSION 1
#define KEEPER_VARIABLE "SHUNT_KEEPER"
#define KEEPER_BODY_MAX 1024
#define KEEPER_FDS_MAX 16
#define KEEPER_KEY_LEAST 16 /* bytes in the rdma path's key */

/* All in hexadecimal digits, with no terminator. */
struct keeper_ticket {
    char name[16];
    char program_secret[32], keeper_secret[32];
};

static_assert(sizeof settings.keeper == sizeof(struct keeper_ticket) + 1, "it holds a ticket");

enum keeper_service_id {
    KEEPER_HELLO,
    KEEPER_WIRE_STREAM, /* before the taps go: a stray segment would reset a socket in repair */
    KEEPER_WIRE,
    KEEPER_RDMA,
    KEEPER_SERVICES,
};

struct keeper_hello {
    uint32_t version;
    char secret[32];
};

struct keeper_message {
    uint8_t service; /* enum keeper_service_id */
    uint8_t op;      /* the service's own */
    bool notice;     /* a request that wants no reply */
    int32_t result;  /* of a reply: 0 or more, or -errno */
    void *body;
    size_t size;
    int fds[KEEPER_FDS_MAX];
    unsigned fd_count;
};

/* These return 0 or -errno. `size` tells keeper_receive() the room in `body`; a message that does
 * not fit, or the end of the link, is -EPROTO. Descriptors arrive with close-on-exec set. */
int keeper_send(int link, const struct keeper_message *message);
int keeper_receive(int link, struct keeper_message *message);

/* Closes the descriptors that are not -1. */
void keeper_close_fds(struct keeper_message *message);

struct sockaddr_un;
unsigned keeper_address(const struct keeper_ticket *ticket, struct sockaddr_un *address);

/* Compares in constant time. */
bool keeper_hello_is(const struct keeper_hello *hello, const char *secret);

/* Returns a link to the keeper that the settings name, in the calling thread's descriptor table, or
 * -errno. The keeper takes the end of the link, or of the process, as the program's death. */
int keeper_connect(void);

/* Sends a request and waits for the reply, whose result it returns. `reply` may be NULL. The caller
 * keeps other threads off the link meanwhile. A keeper that stays silent for seconds loses the
 * link. */
int keeper_call(int link, const struct keeper_message *request, struct keeper_message *reply);
