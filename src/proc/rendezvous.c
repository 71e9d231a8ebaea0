#include "proc/rendezvous.h"

#include <linux/close_range.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

#include "proc/answer.h"
#include "proc/lock.h"
#include "proc/process.h"
#include "proc/service.h"

#define DELAY_CLASSES 64

enum phase {
    PHASE_STARTING,
    PHASE_RUNNING,
    PHASE_FAILED,
};

uint32_t rendezvous_epoch = 1;

static struct {
    uint32_t phase; /* a futex */
    int tid;
    int epoll;
    bool (*prepare)(void);

    /* Under leaf_lock. */
    bool open;
    bool signalled;
    struct list
        jobs[DELAY_CLASSES]; /* by the magnitude of their delay, so each is about in order */
} thread;

/* A signal is the one way to wake a poll loop without a descriptor in the caller's table. */
static void wake(int tid)
{
    sys(tgkill, process.pid, tid, RENDEZVOUS_SIGNAL);
}

bool rendezvous_post_locked(struct job *job, uint64_t delay_ns)
{
    bool posted = thread.open && !link_listed(&job->link);
    if (posted) {
        job->due = delay_ns ? clock_now() + delay_ns : 0;
        list_append(&thread.jobs[63 - __builtin_clzll(delay_ns | 1)], &job->link);
        if (!thread.signalled)
            wake(thread.tid);
        thread.signalled = true;
    }
    return posted;
}

bool rendezvous_post(struct job *job, uint64_t delay_ns)
{
    lock_take(&leaf_lock);
    bool posted = rendezvous_post_locked(job, delay_ns);
    lock_release(&leaf_lock);
    return posted;
}

/* Takes the first job that is due; if there is none, `*next` is when one will be. */
static struct job *take_job(uint64_t now, uint64_t *next)
{
    struct job *found = NULL;

    *next = FOREVER;
    lock_take(&leaf_lock);
    for (struct list *jobs = thread.jobs; !found && jobs < thread.jobs + DELAY_CLASSES; jobs++) {
        struct job *job = LIST_ENTRY_OF(jobs->first, struct job, link);
        if (job && (job->due <= now || !thread.open))
            list_remove(jobs, &(found = job)->link);
        else if (job)
            *next = min_u64(*next, job->due);
    }
    thread.signalled = found;
    lock_release(&leaf_lock);
    return found;
}

bool rendezvous_watch(struct source *source, int fd, void (*readable)(struct source *source))
{
    struct epoll_event event = {EPOLLIN, {.ptr = source}};

    *source = (struct source){fd, readable};
    if (sys(epoll_ctl, thread.epoll, EPOLL_CTL_ADD, fd, &event) == 0)
        return true;
    rendezvous_close(source);
    return false;
}

void rendezvous_close(struct source *source)
{
    if (source->fd >= 0) {
        sys(epoll_ctl, thread.epoll, EPOLL_CTL_DEL, source->fd);
        sys(close, source->fd);
    }
    source->fd = -1;
}

/* From outside, the signal comes from `shunt off` or from a process that shares a socket. */
static void read_signals(struct source *source)
{
    struct signalfd_siginfo info;

    while (sys(read, source->fd, &info, sizeof info) == sizeof info)
        if ((int)info.ssi_pid != process.pid)
            service_sweep();
}

static bool set_up(struct source *signals)
{
    uint64_t mask = UINT64_C(1) << (RENDEZVOUS_SIGNAL - 1);

    sys(prctl, PR_SET_NAME, "shunt-meet");
    sys(rt_sigprocmask, SIG_BLOCK, &mask, NULL, sizeof mask);
    if (sys(close_range, log_uses_stderr() ? 3 : 0, ~0u, CLOSE_RANGE_UNSHARE) < 0)
        return false;
    if (log_uses_stderr())
        sys(close_range, 0, 1);
    thread.epoll = (int)sys(epoll_create1, 0);
    return rendezvous_watch(signals, (int)sys(signalfd4, -1, &mask, sizeof mask, SFD_NONBLOCK),
                            read_signals) &&
           thread.prepare();
}

static void *run(void *unused)
{
    struct source signals;

    self.is_library = true;
    thread.tid = (int)sys(gettid);
    bool ready = set_up(&signals);
    if (ready)
        answer_start();
    lock_take(&leaf_lock);
    thread.open = ready;
    lock_release(&leaf_lock);
    store_release(&thread.phase, ready ? PHASE_RUNNING : PHASE_FAILED);
    futex_wake(&thread.phase);

    while (ready) {
        uint64_t now = clock_now(), next;
        bool last_round = !load_acquire(&thread.open);
        for (struct job *job; (job = take_job(now, &next));)
            job->run(job);
        if (last_round)
            break;

        /* One event at a time, since a callback may free another source. */
        struct epoll_event event;
        long timeout = next == FOREVER ? -1 : (long)((next - now) / MILLISECOND) + 1;
        if (sys(epoll_pwait, thread.epoll, &event, 1, timeout) == 1) {
            struct source *source = event.data.ptr;
            source->readable(source);
        }
    }
    return unused;
}

bool rendezvous_start(bool (*prepare)(void))
{
    thread.prepare = prepare;
    thread.phase = PHASE_STARTING;
    thread.signalled = false;
    if (!process_start_thread(run, NULL))
        return false;
    while (load_acquire(&thread.phase) == PHASE_STARTING)
        futex_wait(&thread.phase, PHASE_STARTING, FOREVER);
    if (thread.phase == PHASE_FAILED) {
        process_await_thread(thread.tid);
        rendezvous_epoch++;
        return false;
    }
    stats.wake_tid = thread.tid;
    return true;
}

void rendezvous_stop(void)
{
    stats.wake_tid = 0;
    lock_take(&leaf_lock);
    thread.open = false;
    wake(thread.tid);
    lock_release(&leaf_lock);
    process_await_thread(thread.tid);
    rendezvous_epoch++;
}

void rendezvous_after_fork(void)
{
    for (struct list *jobs = thread.jobs; jobs < thread.jobs + DELAY_CLASSES; jobs++)
        while (jobs->first)
            list_remove(jobs, jobs->first);
    thread.open = false;
    stats.wake_tid = 0;
    rendezvous_epoch++;
}
