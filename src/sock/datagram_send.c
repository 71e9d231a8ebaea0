#include "base/settings.h"
#include "sock/datagram.h"

#define PLAIN_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM | MSG_EOR | MSG_BATCH)

/* One batch in so many shows the paths of a hot socket where it sends. A prime, so that sockets
 * which take turns on a thread all get theirs. */
#define OFFER_EVERY 31

uint32_t datagram_kernel_sends[1024];

/* False for a name that the kernel would refuse, or that needs it. `to` still has the port then. */
static ALWAYS_INLINE bool destination_of(const struct datagrams *datagrams,
                                         const struct msghdr *message, struct datagram_name *to)
{
    const union socket_name *name = message->msg_name;

    to->scope = 0;
    if (!name) {
        to->address = datagrams->peer;
        return to->address.port;
    }
    if (!address_from_name(name, message->msg_namelen, &to->address) || !to->address.port ||
        message->msg_namelen > sizeof(struct sockaddr_storage))
        return false;
    if (likely(name->any.sa_family == AF_INET))
        return true;
    if (message->msg_namelen >= sizeof name->v6 &&
        (IN6_IS_ADDR_LINKLOCAL(&to->address.ip) || IN6_IS_ADDR_MC_LINKLOCAL(&to->address.ip) ||
         IN6_IS_ADDR_MC_NODELOCAL(&to->address.ip)))
        to->scope = name->v6.sin6_scope_id;
    return datagrams->ipv6 && !name->v6.sin6_flowinfo;
}

/* An empty writev() sends nothing, where every other call sends an empty datagram. */
static ALWAYS_INLINE bool is_plain(const struct datagrams *datagrams, const struct io *io)
{
    return !(io->flags & ~PLAIN_FLAGS) && !io->message->msg_controllen && !datagrams->corked &&
           !datagrams->stamps_sends && io->call != IO_TRANSFER &&
           (io->size || io->call != IO_VECTOR);
}

static void note_kernel_result(struct sock *sock, const struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);

    datagrams->sent_fast = false;
    store_relaxed(&datagrams->error_due, true);
    sock_count(sock, io);
}

/* Releases the lock. `offered` says that the flows have refused the datagram. */
static NOINLINE enum io_status send_by_kernel(struct sock *sock, struct io *io,
                                              const struct datagram_name *to, bool offered)
{
    struct datagrams *datagrams = datagrams_of(sock);
    bool more = (io->flags & MSG_MORE) || io->call == IO_TRANSFER;

    datagrams->corked |= more;
    bool open = sock_call_kernel(sock, io, &io->result);
    fetch_add(datagram_sends_to(to->address.port), 1);
    if (open) {
        if (!more && io->result >= 0 && (io->size || io->call != IO_VECTOR))
            datagrams->corked = false;
        each_flow (flow, datagrams)
            if (offered && flow->path->sent_kernel)
                flow->path->sent_kernel(flow, io->fd, to, io->result);
        note_kernel_result(sock, io);
    }
    sock_unlock(sock, true);
    if (open && io->result >= 0)
        datagram_warm(sock, io->fd, (size_t)io->result);
    return IO_DONE;
}

__attribute__((flatten)) enum io_status datagram_send(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_name to;

    sock_lock(sock, true);
    if (unlikely(table_get(io->fd) != &sock->file)) {
        sock_unlock(sock, true);
        return io_finish(io, io_kernel(io));
    }
    bool offered = destination_of(datagrams, io->message, &to) && is_plain(datagrams, io);
    each_flow (flow, datagrams) {
        if (unlikely(!offered || !datagram_call(flow, send, io->fd, &to, io->at, io->size)))
            continue;
        datagrams->sent_fast = true;
        sock->stats.sent.fast.messages++;
        sock->stats.sent.fast.bytes += io->size;
        sock_unlock(sock, true);
        io->result = (long)(io->fast = io->size);
        return IO_DONE;
    }
    return send_by_kernel(sock, io, &to, offered);
}

static bool paths_want_batch(const struct sock *sock)
{
    static thread_local uint32_t batches;

    return sock->promoted || (sock->hot && (sock->insisted || !settings.promote_after ||
                                            ++batches % OFFER_EVERY == 0));
}

bool datagram_send_batch(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);

    sock_lock(sock, true);
    bool whole = table_get(io->fd) == &sock->file && !(io->flags & MSG_MORE) &&
                 !datagrams->corked && !paths_want_batch(sock);
    bool open = whole && sock_call_kernel(sock, io, &io->result);
    if (open && io->result < 0)
        note_kernel_result(sock, io);
    for (long i = 0; open && i < io->result; i++) {
        struct io one = io_of_batch(io, i);
        struct datagram_name to = {0};

        destination_of(datagrams, one.message, &to);
        fetch_add(datagram_sends_to(to.address.port), 1);
        note_kernel_result(sock, &one);
    }
    sock_unlock(sock, true);
    for (long i = 0; open && i < io->result; i++)
        datagram_warm(sock, io->fd, io_batch(io)[i].msg_len);
    return whole;
}
