/* Shunt's optional API. There is nothing to link: each call is a socket option that the library
 * answers and the kernel refuses, so a program that uses it also runs without Shunt. */
#ifndef SHUNT_H
#define SHUNT_H

#include <stdint.h>
#include <sys/socket.h>

#define SOL_SHUNT 0x5348

enum shunt_option {
    SHUNT_SO_PRESENT = 1,
    SHUNT_SO_INFO,
    SHUNT_SO_PROMOTE,
    SHUNT_SO_SPIN,
};

enum shunt_path {
    SHUNT_PATH_KERNEL,
    SHUNT_PATH_LOCAL,
    SHUNT_PATH_WIRE,
    SHUNT_PATH_RDMA,
};

struct shunt_traffic {
    uint64_t fast_bytes, fast_messages;
    uint64_t kernel_bytes, kernel_messages;
};

struct shunt_info {
    uint32_t path;   /* enum shunt_path */
    char reason[28]; /* why the path is the kernel, as `shunt stat --json` names it */
    struct shunt_traffic sent, received;
};

/* Returns 1 if the library is in this process. */
static inline int shunt_present(void)
{
    int unused;
    socklen_t size = 0;
    return getsockopt(-1, SOL_SHUNT, SHUNT_SO_PRESENT, &unused, &size) == 0;
}

/* Fills `info` and returns 0, or returns -1 if Shunt does not know the descriptor. */
static inline int shunt_info(int fd, struct shunt_info *info)
{
    socklen_t size = sizeof *info;
    return getsockopt(fd, SOL_SHUNT, SHUNT_SO_INFO, info, &size);
}

static inline enum shunt_path shunt_path(int fd)
{
    struct shunt_info info;
    return shunt_info(fd, &info) == 0 ? (enum shunt_path)info.path : SHUNT_PATH_KERNEL;
}

/* Treats the socket as hot now, and waits up to `wait_ms` for a fast path. Returns 0 once it has
 * one, otherwise -1; promotion may still follow. */
static inline int shunt_promote(int fd, int wait_ms)
{
    return setsockopt(fd, SOL_SHUNT, SHUNT_SO_PROMOTE, &wait_ms, sizeof wait_ms);
}

/* Flags that mean nothing to a receive, so the kernel ignores them. */
#define SHUNT_MSG_IN_PLACE (MSG_SYN | MSG_FIN | MSG_RST)

/* recvmsg() for a UDP socket and a message with one iovec, which saves the copy where it can: it
 * then points iov_base at the datagram, and leaves the buffer alone. Read the bytes at iov_base
 * afterwards, and set it again before each call. They are read-only, and last until the next
 * receive on the socket or its close. */
static inline ssize_t shunt_receive_in_place(int fd, struct msghdr *message, int flags)
{
    return recvmsg(fd, message, flags | SHUNT_MSG_IN_PLACE);
}

#define SHUNT_SPIN_FOREVER (-1)
#define SHUNT_SPIN_DEFAULT (-2)

/* Makes the calling thread spin this long in each wait before it sleeps. */
static inline int shunt_set_spin(int microseconds)
{
    return setsockopt(-1, SOL_SHUNT, SHUNT_SO_SPIN, &microseconds, sizeof microseconds);
}

#endif
