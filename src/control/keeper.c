#include "control/keeper.h"

#include <string.h>
#include <sys/time.h>
#include <sys/un.h>

#include "base/sys.h"

#define PATIENCE_SECONDS 10

struct head {
    uint8_t service, op, notice, zero;
    int32_t result;
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int) * KEEPER_FDS_MAX)];
};

static long transfer(long call, int link, struct msghdr *message, int flags)
{
    long result;
    do
        result = sys_call(call, link, (long)message, flags, 0, 0, 0);
    while (result == -EINTR);
    return result;
}

int keeper_send(int link, const struct keeper_message *message)
{
    struct head head = {message->service, message->op, message->notice, 0, message->result};
    struct iovec parts[] = {{&head, sizeof head}, {message->body, message->size}};
    struct msghdr out = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    size_t fd_bytes = message->fd_count * sizeof(int);
    union rights rights = {.space = {0}};

    if (fd_bytes) {
        rights.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(fd_bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(rights.space + CMSG_LEN(0), message->fds, fd_bytes);
        out.msg_control = &rights;
        out.msg_controllen = CMSG_SPACE(fd_bytes);
    }
    long sent = transfer(SYS_sendmsg, link, &out, MSG_NOSIGNAL);
    return sent < 0 ? (int)sent : 0;
}

int keeper_receive(int link, struct keeper_message *message)
{
    struct head head = {0};
    union rights rights = {.space = {0}};
    struct iovec parts[] = {{&head, sizeof head}, {message->body, message->size}};
    struct msghdr in = {.msg_iov = parts,
                        .msg_iovlen = COUNT_OF(parts),
                        .msg_control = &rights,
                        .msg_controllen = sizeof rights};

    message->fd_count = 0;
    long size = transfer(SYS_recvmsg, link, &in, MSG_CMSG_CLOEXEC);
    if (size < 0)
        return (int)size;
    if (rights.header.cmsg_type == SCM_RIGHTS) {
        message->fd_count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(message->fds, rights.space + CMSG_LEN(0), message->fd_count * sizeof(int));
    }
    if ((size_t)size < sizeof head || (in.msg_flags & (MSG_TRUNC | MSG_CTRUNC))) {
        keeper_close_fds(message);
        return -EPROTO;
    }
    message->service = head.service;
    message->op = head.op;
    message->notice = head.notice;
    message->result = head.result;
    message->size = (size_t)size - sizeof head;
    return 0;
}

void keeper_close_fds(struct keeper_message *message)
{
    while (message->fd_count) {
        int fd = message->fds[--message->fd_count];
        if (fd >= 0)
            sys(close, fd);
    }
}

unsigned keeper_address(const struct keeper_ticket *ticket, struct sockaddr_un *address)
{
    static const char prefix[] = "\0shunt-keeper-";

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    char *end = mempcpy(address->sun_path, prefix, sizeof prefix - 1);
    end = mempcpy(end, ticket->name, sizeof ticket->name);
    return (unsigned)(end - (char *)address);
}

bool keeper_hello_is(const struct keeper_hello *hello, const char *secret)
{
    unsigned difference = hello->version ^ KEEPER_VERSION;
    for (size_t i = 0; i < sizeof hello->secret; i++)
        difference |= (unsigned char)(hello->secret[i] ^ secret[i]);
    return difference == 0;
}

int keeper_call(int link, const struct keeper_message *request, struct keeper_message *reply)
{
    struct keeper_message empty = {0};
    int error = keeper_send(link, request);

    if (error || request->notice)
        return error;
    if (!reply)
        reply = &empty;
    error = keeper_receive(link, reply);
    if (!error)
        return reply->result;

    /* A late reply would be taken for the next request's. */
    if (error == -EAGAIN)
        sys(shutdown, link, SHUT_RDWR);
    return error;
}

static int greet(int link, const struct keeper_ticket *ticket)
{
    struct keeper_hello hello = {.version = KEEPER_VERSION};
    struct keeper_message request = {.service = KEEPER_HELLO, .body = &hello, .size = sizeof hello};
    struct keeper_message reply = request;

    memcpy(hello.secret, ticket->program_secret, sizeof hello.secret);
    int error = keeper_call(link, &request, &reply);
    return error || keeper_hello_is(&hello, ticket->keeper_secret) ? error : -EACCES;
}

int keeper_connect(void)
{
    const struct keeper_ticket *ticket = (const struct keeper_ticket *)settings.keeper;
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    struct sockaddr_un address;

    if (!settings.keeper[0])
        return -ENOENT;
    int link = (int)sys(socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (link < 0)
        return link;
    sys(setsockopt, link, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    sys(setsockopt, link, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    unsigned size = keeper_address(ticket, &address);
    int error = (int)sys(connect, link, &address, size);
    if (!error)
        error = greet(link, ticket);
    if (!error)
        return link;
    sys(close, link);
    return error;
}
