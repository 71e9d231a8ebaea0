/* Where processes meet: abstract Unix sockets, which die with their owner. */
#pragma once

#include <sys/socket.h>

#include "base/base.h"

/* Each returns a non-blocking descriptor or -errno. A name is at most 96 characters. */
int meeting_listen(const char *name);
int meeting_connect(const char *name);

/* Whether the process at the other end of `fd` is root or the user `owner`. */
bool meeting_is_with(int fd, uint32_t owner);

struct ucred meeting_credentials(int fd);
