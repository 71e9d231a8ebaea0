/* Between sock.c, promote.c and tick.c. */
#pragma once

#include "proc/service.h"
#include "sock/sock.h"

/* Under table_lock. */
extern struct pool sock_pool;

extern const struct service_client sock_service;

/* Under table_lock, on a hot socket: one step of a retreat. */
enum retreat_result sock_step_back(struct sock *sock, int fd, enum reason reason);

/* Under table_lock: does what the service thread would. Returns whether it wants the next tick. */
bool sock_tick(struct sock *sock, uint64_t now);
