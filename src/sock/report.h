/* --report and --require-fast: both follow the sockets that are hot and yet on the kernel. */
#pragma once

#include "base/base.h"

struct sock;

/* Since the socket was made, or last promoted. */
struct shortfall {
    uint64_t overdue_since;
    uint32_t messages;
    uint8_t reason; /* enum reason: the last that tells why */
};

/* With no lock, after each call that the kernel carried, if either setting is on. */
void report_call(struct sock *sock, int fd);

/* Under table_lock, as the socket closes. */
void report_close(struct sock *sock, int fd);

/* Before the retreat at exit, which replaces the reasons. Returns false if the process must fail.
 */
bool report_exit(void);
