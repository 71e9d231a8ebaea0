#include "worlds.h"

#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    PATIENCE_S = 20,
    HISTORY = 16
};

static const char *const call_names[] = {
#define X(name) #name,
    CALLS(X)
#undef X
};

static struct mailbox *mailboxes[WORLDS];
static struct step {
    struct op op;
    struct result result;
} history[HISTORY];

static void print_op(const struct op *op)
{
    printf(
        "actor %d %s end=%d fd=%d other=%d how=%d flags=%#x size=%u key=%u fds=%#lx timeout=%d%s",
        op->actor, call_names[op->call], op->end, op->fd, op->other, op->how, op->flags, op->size,
        op->call == CALL_EPOLL_CTL ? op->random : 0, op->fds, op->timeout_ms,
        op->in_thread ? " (thread)" : "");
}

static void print_result(const struct result *result)
{
    printf(" -> %ld %s sigpipes=%d detail=%lx fast=%lu", result->value,
           strerrorname_np(result->error) ?: "0", result->sigpipes, result->detail,
           result->fast_bytes);
    for (uint32_t i = 0; i < result->event_count; i++)
        printf(" %u:%#x", result->events[i].key, result->events[i].events);
    putchar('\n');
}

static void print_step(const struct step *step)
{
    print_op(&step->op);
    print_result(&step->result);
}

[[noreturn]] static void fail(const struct op *op, const char *what)
{
    for (uint64_t i = run.calls - min_u64(run.calls, HISTORY); i < run.calls && !run.verbose; i++)
        print_step(&history[i % HISTORY]);
    printf("FAILED, %s: ", what);
    print_op(op);
    printf("\nTo see all of it: differential --seed %u --episodes 1 --verbose%s\n", run.seed,
           run.udp ? " --udp" : "");
    worlds_end();
    exit(1);
}

static void start(enum world world, const char *setting)
{
    int file = memfd_create("mailboxes", MFD_CLOEXEC), pass[2];
    size_t size = ACTORS * sizeof(struct mailbox);
    if (ftruncate(file, (off_t)size) || socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, pass))
        err(2, "starting a world");
    mailboxes[world] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int actor = 0; actor < ACTORS; actor++) {
        sem_init(&mailboxes[world][actor].posted, 1, 0);
        sem_init(&mailboxes[world][actor].done, 1, 0);
    }

    fflush(stdout);
    if (fork() == 0) {
        dup2(file, FD_MAILBOXES);
        dup2(pass[0], FD_PASS_IN);
        dup2(pass[1], FD_PASS_OUT);
        close_range(3, FDS, 0);
        if (world == SHUNT && run.library) {
            putenv((char *)setting);
            if (run.wire)
                execl(run.library, "shunt", "run", "--wire", run.wire, ACTOR, "0", NULL);
            setenv("LD_PRELOAD", run.library, 1);
        }
        execl(ACTOR, ACTOR, "0", NULL);
        err(2, "%s", ACTOR);
    }
    close(file);
    close(pass[0]);
    close(pass[1]);
    collect(world, &(struct op){.call = CALL_EXEC});
}

void worlds_start(const char *setting)
{
    for (enum world world = 0; world < WORLDS; world++)
        start(world, setting);
}

void worlds_end(void)
{
    for (enum world world = 0; world < WORLDS && mailboxes[world]; world++) {
        for (int actor = 0; actor < ACTORS; actor++)
            if (mailboxes[world][actor].pid)
                kill(mailboxes[world][actor].pid, SIGKILL);
        munmap(mailboxes[world], ACTORS * sizeof(struct mailbox));
        mailboxes[world] = NULL;
    }
    while (wait(NULL) > 0)
        ;
}

void post(enum world world, const struct op *op)
{
    struct mailbox *mailbox = &mailboxes[world][op->actor];
    /* A segment that a dying program has not yet looked at counts as still on its way. */
    if (op->call == CALL_EXIT && world == SHUNT && is_on_detour())
        usleep(60000);
    if (op->call == CALL_EXIT && world == SHUNT && run.wire && op->how == EXIT_KILLED)
        usleep(1100000); /* so does a datagram, until the next sweep */
    mailbox->op = *op;
    mailbox->op.never_block = world == KERNEL;
    if (world == KERNEL)
        mailbox->op.timeout_ms = 0;
    sem_post(&mailbox->posted);
}

/* Once it returns true, the process's descriptors are closed. */
static bool ends_within(pid_t pid, int ms)
{
    int process = (int)syscall(SYS_pidfd_open, pid, 0);
    if (process < 0)
        return true;
    bool ended = poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, ms) > 0;
    close(process);
    return ended;
}

struct result collect(enum world world, const struct op *op)
{
    struct mailbox *mailbox = &mailboxes[world][op->actor];
    if (op->call == CALL_EXIT) {
        if (!ends_within(mailbox->pid, PATIENCE_S * 1000))
            fail(op, "the actor does not end");
        mailbox->pid = 0;
        if (world == SHUNT && is_on_detour())
            usleep(300000);
        return (struct result){0};
    }
    for (int waited = 0; waited < PATIENCE_S; waited++) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (sem_timedwait(&mailbox->done, &deadline) == 0)
            return mailbox->result;
        if (mailbox->pid && ends_within(mailbox->pid, 0))
            fail(op, "the actor died");
    }
    fail(op, world == SHUNT ? "no answer under Shunt" : "no answer on the kernel");
}

struct result ask(enum world world, const struct op *op)
{
    post(world, op);
    return collect(world, op);
}

/* An edge with no news is allowed, and the kernel gives some too. So Shunt's world may have any
 * extra edge, and may lack one that says only "writable": CALL_SEND_ALL hangs without a needed one.
 */
static bool same_events(const struct result *kernel, const struct result *shunt)
{
    const struct event *k = kernel->events, *k_end = k + kernel->event_count;
    const struct event *s = shunt->events, *s_end = s + shunt->event_count;
    while (k < k_end || s < s_end) {
        if (k < k_end && s < s_end && k->key == s->key) {
            if (k++->events != s++->events)
                return false;
        } else if (s < s_end && (k == k_end || s->key < k->key)) {
            if (!(s->key & KEY_EDGE) || (s > shunt->events && s[-1].key == s->key))
                return false;
            run.spare_edges++;
            s++;
        } else if (!(k->key & KEY_EDGE) || k++->events != EPOLLOUT) {
            return false;
        }
    }
    return true;
}

void compare(const struct op *op, const struct result *kernel, const struct result *shunt)
{
    if (kernel->value != shunt->value || kernel->error != shunt->error ||
        kernel->sigpipes != shunt->sigpipes || kernel->detail != shunt->detail ||
        !same_events(kernel, shunt)) {
        printf("kernel");
        print_result(kernel);
        printf("Shunt ");
        print_result(shunt);
        fail(op, "the results differ");
    }
    struct step *step = &history[run.calls++ % HISTORY];
    *step = (struct step){*op, *shunt};
    if (run.verbose)
        print_step(step);
}

struct result both(const struct op *op)
{
    struct result kernel = ask(KERNEL, op), shunt = ask(SHUNT, op);
    compare(op, &kernel, &shunt);
    return shunt;
}
