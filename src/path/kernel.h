/* What the kernel knows of a real TCP socket: how far each direction has come. */
#pragma once

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include "base/sys.h"
#include "path/path.h"

#define POSITION_TRIES 100

/* The states of tcp_info, which <linux/tcp.h> leaves out. */
enum {
    STATE_ESTABLISHED = 1,
    STATE_FIN_WAIT1 = 4,
    STATE_FIN_WAIT2,
    STATE_CLOSE = 7,
    STATE_CLOSE_WAIT,
};

static inline bool tcp_info_of(int fd, struct tcp_info *info)
{
    *info = (struct tcp_info){0};
    return sys_get_option(fd, IPPROTO_TCP, TCP_INFO, info, sizeof *info);
}

/* The one-shot error that a failed send has consumed, or 0. It is EPIPE if a reset followed the
 * peer's FIN, but a send fails the same way after a shutdown. */
static inline int kernel_error_taken(int fd, long result)
{
    struct tcp_info info;

    if (result == -EPIPE)
        return tcp_info_of(fd, &info) && info.tcpi_state == STATE_CLOSE ? EPIPE : 0;
    return is_socket_error(result) ? (int)-result : 0;
}

/* How many bytes have been given to the kernel, by anyone; but each segment that a firewall or a
 * full queue refused on the way out counts again. */
static inline uint64_t kernel_sent_by(const struct tcp_info *info)
{
    return info->tcpi_bytes_sent - info->tcpi_bytes_retrans + info->tcpi_notsent_bytes;
}

/* The exact count, which takes three calls; `info` is from the last. A connecting end's SYN was
 * acknowledged as a byte. */
static inline uint64_t kernel_sent_exactly(int fd, bool accepted, struct tcp_info *info)
{
    struct tcp_info before;
    int queued = 0;

    for (int i = 0; i < POSITION_TRIES; i++) {
        tcp_info_of(fd, &before);
        sys(ioctl, fd, SIOCOUTQ, &queued);
        if (!tcp_info_of(fd, info) || before.tcpi_bytes_acked == info->tcpi_bytes_acked)
            break;
    }
    return info->tcpi_bytes_acked + (uint64_t)queued - !accepted;
}

/* How many bytes have been read from the kernel, by anyone. It fails once the peer's FIN has come,
 * which the kernel counts as a byte. */
static inline bool kernel_position(int fd, uint64_t *position)
{
    struct tcp_info before, after;
    int unread = 0;

    for (int i = 0; i < POSITION_TRIES; i++) {
        if (!tcp_info_of(fd, &before) || sys(ioctl, fd, FIONREAD, &unread) < 0 ||
            !tcp_info_of(fd, &after))
            return false;
        if (after.tcpi_state != STATE_ESTABLISHED && after.tcpi_state != STATE_FIN_WAIT1 &&
            after.tcpi_state != STATE_FIN_WAIT2)
            return false;
        *position = after.tcpi_bytes_received - (uint64_t)unread;
        if (before.tcpi_bytes_received == after.tcpi_bytes_received)
            return true;
    }
    return false;
}
