/* Giving a socket's unread datagrams to the kernel, by sending them to this host again. They land
 * behind what the real socket holds, so if some of that is newer it goes round with them. */
#pragma once

#include "path/wire/inbox.h"

/* Whether write_back() can take what the real socket holds: a read would take its error first, and
 * a group's datagram cannot be sent again without every member getting it. */
bool write_back_can_merge(const struct datagram_socket *socket, int fd);

/* Returns how many letters it gave. It stops at one for a group, or that the kernel refuses. With
 * `merge`, `passed` is BPF's count of datagrams before the first that the real socket holds. */
uint32_t write_back(struct inbox *inbox, const struct datagram_socket *socket, int fd, bool merge,
                    uint32_t passed);
