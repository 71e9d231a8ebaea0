/* The keeper: the helper process of `wire` and `rdma`. It holds what must not be in the program
 * (privileges, libraries) or must outlive it (unsent bytes). It is one thread in an epoll loop,
 * and ends when it has no program left and no service holds it. control/keeper.h is its protocol.
 *
 * A service is one file that defines a `struct keeper_service` by KEEPER_SERVICE(). */
#pragma once

#include <sys/types.h>

#include "control/keeper.h"

/* One link from a program. */
struct keeper_client {
    pid_t pid;
    void *state[KEEPER_SERVICES]; /* each service's own; NULL at first */
};

struct keeper_service {
    /* Returns the reply's result. `reply` has room for KEEPER_BODY_MAX bytes and is empty; its
     * descriptors stay the service's. The request's are closed afterwards: keep one by putting -1
     * in its place. Nothing in a request can be trusted. */
    int (*request)(struct keeper_client *client, struct keeper_message *request,
                   struct keeper_message *reply);

    /* The program died, ran another, or closed the link. Called where the service has state, after
     * the last request, in the order of enum keeper_service_id. `client` is then freed. */
    void (*gone)(struct keeper_client *client);
};

extern const struct keeper_service *keeper_services[KEEPER_SERVICES];

#define KEEPER_SERVICE(id, ...)                                     \
    __attribute__((constructor)) static void register_##id(void)    \
    {                                                               \
        static const struct keeper_service service = {__VA_ARGS__}; \
        keeper_services[id] = &service;                             \
    }

/* Something to wait for: a descriptor, a time, or both. Start from KEEPER_EVENT(). An event may be
 * cancelled and freed from any callback. */
struct keeper_event {
    void (*fire)(struct keeper_event *event);
    int fd;
    uint64_t deadline;
    struct keeper_event *next_timed;
};

#define KEEPER_EVENT(callback) ((struct keeper_event){.fire = (callback), .fd = -1})

/* Fires for as long as `fd` has one of the epoll `events`. Call it again to change them. */
bool keeper_watch(struct keeper_event *event, int fd, uint32_t events);

/* Fires once, at a time of clock_now(). It replaces an earlier deadline. */
void keeper_at(struct keeper_event *event, uint64_t deadline);

/* Ends both. The descriptor stays open. */
void keeper_cancel(struct keeper_event *event);

/* Closes a program's descriptor without waiting out its SO_LINGER, as the program's exit would. */
void keeper_close(int fd);

/* Keeps the keeper alive for work that outlasts a program. */
void keeper_hold(void);
void keeper_release(void);

/* The rest is for main(). */

bool keeper_loop_open(void);

/* Runs until nothing holds the keeper. */
void keeper_loop_run(void);

/* Makes up a ticket and takes clients that show it. */
bool keeper_listen(struct keeper_ticket *ticket);

/* Holds the keeper while a process lives. */
bool keeper_follow(pid_t pid);

/* Follows every process that has the ticket in its environment. Returns whether there was one. */
bool keeper_follow_heirs(void);
