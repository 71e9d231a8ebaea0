/* What the rdma cases share. They run in the lab, where the device's own counter proves the path.
 */
#pragma once

#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

#define KIB ((size_t)1024)

long number_in(const char *path);

/* The packets that the device has sent, acknowledgements too. */
long device_packets(void);

/* With two guests: connects `fd`, a new stream socket, to the other's, and returns this end. */
int connect_guests(int fd, int port);
bool is_first_guest(void);

/* Passes messages until `fd` is on the kernel for this reason. Only the other end need be right if
 * `reason` is NULL. */
void talk_until_reason(int fd, const char *reason);

/* Sends and receives `size` bytes each way at once, in pieces of every size, with `midway` called
 * when half has been received. Returns whether this end saw the link fail. */
bool exchange_pattern(int fd, size_t size, void (*midway)(void));
