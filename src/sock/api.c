#include "sock/api.h"

static struct shunt_traffic traffic_of(const struct stats_direction *counts)
{
    return (struct shunt_traffic){counts->fast.bytes, counts->fast.messages, counts->kernel.bytes,
                                  counts->kernel.messages};
}

long api_get(struct sock *sock, int name, void *value, socklen_t *size)
{
    if (name == SHUNT_SO_PRESENT)
        return 0;
    if (name != SHUNT_SO_INFO || !sock)
        return -ENOPROTOOPT;

    struct shunt_info info = {.path = sock->leaving ? SHUNT_PATH_KERNEL : sock->stats.path};
    const char *reason = reason_texts[sock->leaving ?: sock->stats.reason].name;

    memcpy(info.reason, reason, min_u64(strlen(reason), sizeof info.reason - 1));
    if (sock->stats.generation == stats.generation) {
        info.sent = traffic_of(&sock->stats.sent);
        info.received = traffic_of(&sock->stats.received);
    }
    *size = (socklen_t)min_u64(*size, sizeof info);
    memcpy(value, &info, *size);
    return 0;
}

long api_set(struct sock *sock, int fd, int name, int value)
{
    if (name != SHUNT_SO_PROMOTE || !sock)
        return -ENOPROTOOPT;
    return sock_promote(sock, fd, value > 0 ? (uint64_t)value * MILLISECOND : 0) ? 0 : -EAGAIN;
}
