#include "common.h"

#include <dirent.h>

void send_unread(int fd, uint64_t offset, size_t size)
{
    /* In two sends, since one may be the message that tests the firewall. */
    uint64_t before = info_of(fd).sent.fast_bytes;
    send_pattern(fd, offset, size / 2);
    send_pattern(fd, offset + size / 2, size - size / 2);
    CHECK_FAST_SENT(fd, before + 1);
}

int ends_loaded(void)
{
    int fd = ends_promoted();
    send_unread(fd, 0, UNREAD);
    meet();
    return fd;
}

int unread_bytes(int fd)
{
    int size = -1;
    OK(ioctl(fd, FIONREAD, &size));
    return size;
}

void await_unread(int fd, int size)
{
    WAIT_UNTIL(unread_bytes(fd) >= size);
    CHECK_EQ(unread_bytes(fd), size);
}

void close_with_reset(int fd)
{
    OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    OK(close(fd));
}

void set_timeout(int fd, int option, unsigned milliseconds)
{
    struct timeval time = {milliseconds / 1000, milliseconds % 1000 * 1000};
    OK(setsockopt(fd, SOL_SOCKET, option, &time, sizeof time));
}

void echo(int fd)
{
    char buffer[4096];
    for (ssize_t size; (size = OK(read(fd, buffer, sizeof buffer))) > 0;)
        CHECK_EQ(write(fd, buffer, (size_t)size), size);
}

void check_echo(int fd, uint64_t offset, size_t size)
{
    send_pattern(fd, offset, size);
    recv_pattern(fd, offset, size);
}

int epoll_change(int set, int operation, int fd, uint32_t events)
{
    return epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.u64 = (uint64_t)fd}});
}

int epoll_with(int fd, uint32_t events)
{
    int set = OK(epoll_create1(EPOLL_CLOEXEC));
    OK(epoll_change(set, EPOLL_CTL_ADD, fd, events));
    return set;
}

uint32_t epoll_one(int set, int timeout_ms)
{
    struct epoll_event events[4];
    int ready = OK(epoll_wait(set, events, COUNT_OF(events), timeout_ms));
    CHECK_LE(ready, 1);
    return ready ? events[0].events : 0;
}

static void *call_run(void *argument)
{
    struct call *call = argument;
    store_release(&call->tid, gettid());
    call->result = call->function(call->fd);
    call->error = errno;
    store_release(&call->done, true);
    return NULL;
}

void call_start(struct call *call, long (*function)(int fd), int fd)
{
    *call = (struct call){.function = function, .fd = fd};
    CHECK_EQ(pthread_create(&call->thread, NULL, call_run, call), 0);
    WAIT_UNTIL(load_acquire(&call->tid));
}

void call_block(struct call *call, long (*function)(int fd), int fd)
{
    call_start(call, function, fd);
    await_asleep(call->tid);
    /* The first sleep may have been on a lock, on the way in. */
    sleep_ms(2);
    await_asleep(call->tid);
}

bool call_done(const struct call *call)
{
    return load_acquire(&call->done);
}

long call_finish(struct call *call)
{
    WAIT_UNTIL(call_done(call));
    CHECK_EQ(pthread_join(call->thread, NULL), 0);
    errno = call->error;
    return call->result;
}

long wait_in_recv(int fd)
{
    return recv(fd, &(char){0}, 1, 0);
}

long wait_in_read(int fd)
{
    return read(fd, &(char){0}, 1);
}

long wait_in_poll(int fd)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1);
}

long wait_in_select(int fd)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    return select(fd + 1, &readable, NULL, NULL, NULL);
}

long wait_in_epoll(int fd)
{
    int set = epoll_with(fd, EPOLLIN);
    long ready = epoll_wait(set, &(struct epoll_event){0}, 1, -1);
    int error = errno;
    close(set);
    errno = error;
    return ready;
}

long wait_in_accept(int listener)
{
    return accept(listener, NULL, NULL) < 0 ? -1 : 1;
}

const struct waiter waiters[] = {
    {"recv", wait_in_recv},     {"read", wait_in_read},   {"poll", wait_in_poll},
    {"select", wait_in_select}, {"epoll", wait_in_epoll},
};

volatile sig_atomic_t signals_seen;

void count_signal(int number)
{
    (void)number;
    signals_seen++;
}

void on_signal(int number, void (*handler)(int), int flags)
{
    OK(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

int count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    CHECK(listing);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

long proc_figure(const char *path, const char *name)
{
    char text[8192];
    int fd = OK(open(path, O_RDONLY));
    text[OK(read(fd, text, sizeof text - 1))] = 0;
    close(fd);
    const char *found = strstr(text, name);
    CHECK(found);
    return strtol(found + strlen(name), NULL, 10);
}

void limit(int resource, rlim_t value)
{
    struct rlimit now;
    OK(getrlimit(resource, &now));
    now = (struct rlimit){value, max_u64(now.rlim_max, value)};
    if (setrlimit(resource, &now) != 0)
        skip("needs a higher resource limit than this user may set");
}

void pause_busily(uint64_t ns)
{
    for (uint64_t until = clock_now() + ns; clock_now() < until;)
        cpu_relax();
}
