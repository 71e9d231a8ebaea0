/* The library's side of shunt.h. `sock` may be NULL. Each returns 0 or -errno. */
#pragma once

#include "sock/sock.h"

long api_get(struct sock *sock, int name, void *value, socklen_t *size);
long api_set(struct sock *sock, int fd, int name, int value);
