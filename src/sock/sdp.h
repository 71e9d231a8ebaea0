/* AF_INET_SDP: a program that asks for an SDP stream gets a TCP socket. */
#pragma once

#include "sock/sock.h"

/* The IP family that stands for an SDP one; any other is returned as it is. */
int sdp_ip_family(int family);

/* ops->bind or ops->connect, for any socket. An SDP one takes an address of any IP or SDP family.
 */
long sdp_give_name(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size,
                   long (*call)(struct sock *, int, const struct sockaddr *, socklen_t));
