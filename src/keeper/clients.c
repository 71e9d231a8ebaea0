/* The programs that the keeper serves: their links, their requests and their deaths. */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/sys.h"
#include "keeper/keeper.h"

/* How long a stranger may hold a descriptor of ours, and the pause when we have none to give. */
#define HELLO_PATIENCE (10 * SECOND)
#define ACCEPT_PAUSE (100 * MILLISECOND)

struct client {
    struct keeper_client public;
    struct keeper_event link, death;
    bool greeted;
};

const struct keeper_service *keeper_services[KEEPER_SERVICES];
static struct keeper_ticket ticket;
static struct keeper_event listener;

static void interrupt(int number)
{
    (void)number;
}

/* The program may still hold the socket, so the option must stay. A signal ends the wait. */
void keeper_close(int fd)
{
    static const struct itimerval soon = {{.tv_usec = 100}, {.tv_usec = 100}}, never;
    struct linger linger = {0};
    sigset_t none;

    sys_get_option(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
    if (linger.l_onoff) {
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        signal(SIGALRM, interrupt);
        setitimer(ITIMER_REAL, &soon, NULL);
    }
    close(fd);
    if (linger.l_onoff)
        setitimer(ITIMER_REAL, &never, NULL);
}

static void close_event(struct keeper_event *event)
{
    int fd = event->fd;
    keeper_cancel(event);
    if (fd >= 0)
        close(fd);
}

static bool watch_death(struct keeper_event *event, pid_t pid)
{
    int pidfd = (int)sys(pidfd_open, pid, 0);
    if (pidfd >= 0 && !keeper_watch(event, pidfd, EPOLLIN))
        close(pidfd);
    return event->fd >= 0;
}

static void followed_died(struct keeper_event *event)
{
    close_event(event);
    free(event);
    keeper_release();
}

bool keeper_follow(pid_t pid)
{
    struct keeper_event *event = malloc(sizeof *event);
    if (!event)
        return false;
    *event = KEEPER_EVENT(followed_died);
    if (!watch_death(event, pid)) {
        free(event);
        return false;
    }
    keeper_hold();
    return true;
}

static bool holds_ticket(const char *environment)
{
    FILE *file = fopen(environment, "re");
    char *entry = NULL;
    size_t room = 0;
    bool found = false;

    if (!file)
        return false;
    for (ssize_t size; !found && (size = getdelim(&entry, &room, '\0', file)) > 0;)
        found = memmem(entry, (size_t)size, &ticket, sizeof ticket);
    free(entry);
    fclose(file);
    return found;
}

bool keeper_follow_heirs(void)
{
    glob_t all;
    bool any = false;

    if (glob("/proc/[0-9]*/environ", GLOB_NOSORT, NULL, &all))
        return false;
    for (size_t i = 0; i < all.gl_pathc; i++) {
        const char *path = all.gl_pathv[i];
        if (holds_ticket(path))
            any |= keeper_follow((pid_t)strtol(path + strlen("/proc/"), NULL, 10));
    }
    globfree(&all);
    return any;
}

static void drop(struct client *client)
{
    for (unsigned id = 0; id < KEEPER_SERVICES; id++) {
        if (client->public.state[id])
            keeper_services[id]->gone(&client->public);
    }
    close_event(&client->link);
    close_event(&client->death);
    if (client->greeted)
        keeper_release();
    free(client);
}

static int greet(struct client *client, const struct keeper_message *request,
                 struct keeper_message *reply)
{
    struct keeper_hello *hello = reply->body;

    if (request->size != sizeof *hello || !keeper_hello_is(request->body, ticket.program_secret))
        return -EACCES;
    hello->version = KEEPER_VERSION;
    memcpy(hello->secret, ticket.keeper_secret, sizeof hello->secret);
    reply->size = sizeof *hello;

    /* A fork child may hold the link open. In another PID namespace the link alone must do. */
    watch_death(&client->death, client->public.pid);
    keeper_at(&client->link, FOREVER);
    client->greeted = true;
    keeper_hold();
    return 0;
}

/* Serves one request. Returns 0, -EAGAIN if there is none, or why the link is finished. */
static int serve(struct client *client)
{
    alignas(max_align_t) char in[KEEPER_BODY_MAX], out[KEEPER_BODY_MAX] = {0};
    struct keeper_message request = {.body = in, .size = sizeof in}, reply = {.body = out};
    int error = keeper_receive(client->link.fd, &request);

    /* A program that dies with a reply unread resets the link, but its notices are still there. */
    if (error)
        return error == -ECONNRESET ? 0 : error;
    if (!client->greeted)
        reply.result = greet(client, &request, &reply);
    else if (request.service < KEEPER_SERVICES && keeper_services[request.service])
        reply.result = keeper_services[request.service]->request(&client->public, &request, &reply);
    else
        reply.result = -ENOSYS;
    for (unsigned i = 0; i < request.fd_count; i++)
        if (request.fds[i] >= 0)
            keeper_close(request.fds[i]);
    if (!request.notice)
        keeper_send(client->link.fd, &reply);
    return client->greeted ? 0 : -EACCES;
}

static void link_ready(struct keeper_event *event)
{
    struct client *client = container_of(event, struct client, link);
    int error = serve(client);

    if (error && (error != -EAGAIN || !client->greeted))
        drop(client);
}

static void client_died(struct keeper_event *event)
{
    struct client *client = container_of(event, struct client, death);

    shutdown(client->link.fd, SHUT_RD);
    while (serve(client) == 0)
        continue;
    drop(client);
}

static void accept_client(struct keeper_event *event)
{
    int link = accept4(event->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    struct ucred peer = {0};

    if (link < 0 && errno != EAGAIN) {
        keeper_watch(event, event->fd, 0);
        keeper_at(event, clock_now() + ACCEPT_PAUSE);
        return;
    }
    keeper_watch(event, event->fd, EPOLLIN);
    if (link < 0)
        return;

    struct client *client = calloc(1, sizeof *client);
    if (client) {
        sys_get_option(link, SOL_SOCKET, SO_PEERCRED, &peer, sizeof peer);
        client->public.pid = peer.pid;
        client->link = KEEPER_EVENT(link_ready);
        client->death = KEEPER_EVENT(client_died);
        if (keeper_watch(&client->link, link, EPOLLIN)) {
            keeper_at(&client->link, clock_now() + HELLO_PATIENCE);
            return;
        }
    }
    free(client);
    close(link);
}

bool keeper_listen(struct keeper_ticket *made)
{
    unsigned char *digits = (unsigned char *)&ticket;
    struct sockaddr_un address;

    if (getrandom(digits, sizeof ticket, 0) != sizeof ticket)
        return false;
    for (size_t i = 0; i < sizeof ticket; i++)
        digits[i] = "0123456789abcdef"[digits[i] & 15];
    *made = ticket;

    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    unsigned size = keeper_address(&ticket, &address);
    listener = KEEPER_EVENT(accept_client);
    return fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0 &&
           listen(fd, SOMAXCONN) == 0 && keeper_watch(&listener, fd, EPOLLIN);
}
