#include "proc/process.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "control/rules.h"
#include "proc/hidden.h"
#include "proc/lock.h"
#include "proc/service.h"

#define STACK_SIZE ((size_t)1024 * 1024)

struct process process;

struct stats_process stats = {
    .magic = STATS_MAGIC,
    .version = STATS_VERSION,
    .generation = 1,
    .private_bytes = &pages_total,
};

__attribute__((constructor)) void process_init(void)
{
    if (likely(process.pid))
        return;

    int saved = errno;
    process.pid = (int)sys(getpid);
    settings_load();
    rules_load();
    errno = saved;
}

bool process_start_thread(void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all;
    int error = EINVAL;

    sigfillset(&all);
    /* The program's thread-local data comes out of the stack, and may not fit in a small one. */
    for (size_t size = STACK_SIZE; error == EINVAL && size <= 256 * STACK_SIZE; size *= 4) {
        pthread_attr_init(&attributes);
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
        pthread_attr_setstacksize(&attributes, size);
        error = pthread_attr_setsigmask_np(&attributes, &all);
        if (!error)
            error = pthread_create(&thread, &attributes, run, argument);
        pthread_attr_destroy(&attributes);
    }
    return !error;
}

/* pthread_join() returns while the kernel still counts the thread, which fails unshare(). */
void process_await_thread(int tid)
{
    while (tid && sys(tgkill, process.pid, tid, 0) == 0)
        sys_sleep(50 * MICROSECOND);
}

static bool read_text(const char *path, char *text, size_t size)
{
    long fd = sys(openat, AT_FDCWD, path, O_RDONLY);
    long length = sys(read, fd, text, size - 1);

    sys(close, fd);
    text[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

/* Both ends often share a quota, and a throttled group stalls for the rest of its period. */
void process_read_quota(void)
{
    char groups[1024], path[sizeof groups + 32], limit[64];
    char *group =
        read_text("/proc/self/cgroup", groups, sizeof groups) ? strstr(groups, "0::/") : NULL;
    bool limited = false;

    if (group) {
        group += strlen("0::");
        group[strcspn(group, "\n")] = '\0';
    }
    while (group) {
        char *period, *last = strrchr(group, '/');
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", group);
        if (read_text(path, limit, sizeof limit)) {
            unsigned long quota = strtoul(limit, &period, 10);
            limited |= quota && quota < 2 * strtoul(period, NULL, 10);
        }
        if (!last)
            break;
        *last = '\0';
    }
    process.cpu_limited = limited;
}

void process_after_fork(void)
{
    process.pid = (int)sys(getpid);
    stats.generation++;
    stats.closed_sent = stats.closed_received = (struct stats_direction){0};
    stats.closed_drops = stats.promotions = stats.retreats = 0;
    thread_after_fork();
    service_after_fork();
    hidden_after_fork();
}
