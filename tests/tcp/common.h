/* What the TCP cases share. Those named stream_*, close_* and exit_* have two ends and assume
 * nothing of the path, so they also run between two hosts. */
#pragma once

#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* A handy amount to leave in flight: several pages, and well within any buffer. */
#define UNREAD 10000
/* How long to watch for what must not happen. It spans two write-back ticks. */
#define QUIET_MS 50

/* Sends the pattern, to a reader that is not waiting, and proves that the fast path took it. */
void send_unread(int fd, uint64_t offset, size_t size);
/* Both ends call this. Each gets a promoted connection that holds UNREAD bytes each way. */
int ends_loaded(void);
int unread_bytes(int fd);
void await_unread(int fd, int size);
void close_with_reset(int fd);
void set_timeout(int fd, int option, unsigned milliseconds);
/* Copies the socket's input to its output until the stream ends. */
void echo(int fd);
/* Sends `size` bytes of the pattern and checks that they come back. */
void check_echo(int fd, uint64_t offset, size_t size);

/* A new epoll set that holds `fd`, with the descriptor as its data. */
int epoll_with(int fd, uint32_t events);
int epoll_change(int set, int operation, int fd, uint32_t events);
/* The events of the only entry that is ready, or 0 if none is. */
uint32_t epoll_one(int set, int timeout_ms);

/* A call made on a thread of its own. */
struct call {
    long (*function)(int fd);
    int fd;
    pthread_t thread;
    pid_t tid;
    long result;
    int error;
    bool done;
};

void call_start(struct call *call, long (*function)(int fd), int fd);
/* The same, and waits until the call sleeps. */
void call_block(struct call *call, long (*function)(int fd), int fd);
bool call_done(const struct call *call);
/* Returns the call's result, with its errno. */
long call_finish(struct call *call);

/* The ways to wait for input. Each returns 1 once there is some; the first two consume a byte. */
long wait_in_recv(int fd);
long wait_in_read(int fd);
long wait_in_poll(int fd);
long wait_in_select(int fd);
long wait_in_epoll(int fd);
long wait_in_accept(int listener);

struct waiter {
    const char *name;
    long (*wait)(int fd);
};

extern const struct waiter waiters[5];

void on_signal(int number, void (*handler)(int), int flags);
/* A handler that counts in `signals_seen`. */
void count_signal(int number);
extern volatile sig_atomic_t signals_seen;

void pause_busily(uint64_t ns);
int count_entries(const char *folder);
/* A figure from a "Name: value" file such as /proc/self/status. */
long proc_figure(const char *path, const char *name);
void limit(int resource, rlim_t value);
