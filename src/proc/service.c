#include "proc/service.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/single_threaded.h>

#include "proc/lock.h"
#include "proc/process.h"
#include "proc/rendezvous.h"

#define IDLE_EXIT (2 * SECOND)
#define RETRY_AFTER SECOND
#define MOST_CHORES 4

enum phase {
    PHASE_STOPPED,
    PHASE_STARTING,
    PHASE_RUNNING,
    PHASE_STOPPING,
};

static struct {
    struct lock lock;
    uint32_t phase; /* a futex; leaves STOPPED and RUNNING only under the lock */
    uint32_t quiescing;
    uint64_t needed_at, failed_at;
    const struct service_client *client;
    int tid;
    bool sweep;
    uint64_t (*chores[MOST_CHORES])(uint64_t now);

    struct robust_list_head robust;
    int life_fd;
    struct life *life; /* always at one address, so that a late wake is harmless */

    uint32_t auditing;
    int audit_tid;
} service;

static void set_phase(enum phase phase)
{
    store_release(&service.phase, phase);
    futex_wake(&service.phase);
}

static enum phase await_phase_other_than(enum phase phase)
{
    while (load_acquire(&service.phase) == phase)
        futex_wait(&service.phase, phase, FOREVER);
    return load_acquire(&service.phase);
}

void service_wake(void)
{
    struct life *life = load_acquire(&service.life);

    if (life && load_acquire(&service.phase) != PHASE_STOPPED) {
        fetch_add(&life->wake, 1);
        life_poke(life);
    }
}

void service_sweep(void)
{
    store_release(&service.sweep, true);
    service_wake();
}

uint32_t service_frozen_count;

void service_await_thaw(void)
{
    uint64_t deadline = 0;

    service_wake();
    while (load_acquire(&service_frozen_count) && service_is_running() && !self.is_library &&
           !signal_holds_lock() && (!deadline || clock_now() < deadline)) {
        deadline = deadline ?: clock_now() + SERVICE_SWEEP;
        sys_sleep(100 * MICROSECOND);
    }
}

void service_chore(uint64_t (*chore)(uint64_t now))
{
    for (size_t i = 0; i < MOST_CHORES && load_acquire(&service.chores[i]) != chore;)
        if (!compare_swap(&service.chores[i], NULL, chore) && service.chores[i] != chore)
            i++;
    service_wake();
}

static uint64_t do_chores(void)
{
    uint64_t next = FOREVER;

    for (size_t i = 0; i < MOST_CHORES && load_acquire(&service.chores[i]); i++)
        next = min_u64(next, service.chores[i](clock_now()));
    return next;
}

int service_life_fd(void)
{
    return service.life_fd;
}

static bool make_life(void)
{
    int fd = (int)sys(memfd_create, "shunt-life", MFD_ALLOW_SEALING);
    if (fd < 0 || sys(fallocate, fd, 0, 0, sizeof(struct life)) < 0)
        return false;

    long page = sys(mmap, service.life, sizeof(struct life), PROT_READ | PROT_WRITE,
                    MAP_SHARED | (service.life ? MAP_FIXED : 0), fd, 0);
    if (page < 0)
        return false;
    sys(madvise, page, sizeof(struct life), MADV_DONTFORK);
    store_release(&service.life, (struct life *)page);
    service.life_fd = fd;
    return sys(fcntl, fd, F_ADD_SEALS,
               F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL) == 0;
}

/* This thread holds no robust mutex of libc's, so the list is free for the life page. */
static void watch_own_death(void)
{
    static struct robust_list entry;

    entry.next = &service.robust.list;
    service.robust =
        (struct robust_list_head){{&entry}, (char *)&service.life->owner - (char *)&entry, NULL};
    store_release(&service.life->owner, (uint32_t)service.tid);
    sys(set_robust_list, &service.robust, sizeof service.robust);
}

/* The kernel treats a list's pending entry like the others, but never reads the entry itself. */
void service_mark_at_death(uint32_t *word)
{
    store_release(&service.robust.list_op_pending,
                  (struct robust_list *)((char *)word - service.robust.futex_offset));
    store_release(word, (uint32_t)service.tid);
}

/* What takes milliseconds has a thread of its own, and so delays no promotion or write-back. It is
 * started by the rendezvous thread, whose private descriptor table it shares. */
static void *run_audit(void *unused)
{
    self.is_library = true;
    store_release(&service.audit_tid, (int)sys(gettid));
    sys(prctl, PR_SET_NAME, "shunt-audit");
    process_read_quota();
    if (settings.profile != PROFILE_LATENCY && audit_wanted())
        audit_run();
    service_sweep();
    biased_enable();
    store_release(&service.auditing, 0);
    futex_wake(&service.auditing);
    return unused;
}

static void start_audit(struct job *job)
{
    (void)job;
    process_await_thread(service.audit_tid);
    service.audit_tid = 0;
    if (!process_start_thread(run_audit, NULL))
        store_release(&service.auditing, 0);
}

static void request_audit(void)
{
    static struct job job = {.run = start_audit};

    if (!exchange(&service.auditing, 1) && !rendezvous_post(&job, 0))
        store_release(&service.auditing, 0);
}

static bool should_end(uint64_t now, enum service_need need)
{
    lock_take(&service.lock);
    /* `shunt on` may have no other way in than the rendezvous thread. */
    if (need != SERVICE_UNNEEDED || load_relaxed(&stats.off))
        service.needed_at = now;
    if (now > service.needed_at + IDLE_EXIT)
        service.phase = PHASE_STOPPING;
    bool end = service.phase == PHASE_STOPPING;
    lock_release(&service.lock);
    return end;
}

static void serve(void)
{
    uint64_t next_sweep = 0;

    request_audit();
    for (;;) {
        uint32_t wake = load_acquire(&service.life->wake);
        uint64_t now = clock_now();
        bool sweep = exchange(&service.sweep, false) || now >= next_sweep;

        if (service.life->clean != process_is_clean())
            store_release(&service.life->clean, process_is_clean());
        if (settings.profile != PROFILE_LATENCY && audit_wanted())
            request_audit();
        if (sweep)
            next_sweep = now + SERVICE_SWEEP;
        enum service_need need = service.client->tick(now, sweep);
        bool end = should_end(now, need);
        uint64_t next =
            min_u64(do_chores(), need == SERVICE_TICKS ? now + SERVICE_TICK : next_sweep);
        if (end)
            return;
        futex_wait(&service.life->wake, wake, next - min_u64(next, clock_now()));
    }
}

static void *run(void *unused)
{
    self.is_library = true;
    service.tid = (int)sys(gettid);
    sys(prctl, PR_SET_NAME, "shunt-service");
    if (settings.binds_threads &&
        sys(sched_setaffinity, 0, sizeof settings.thread_cpus, settings.thread_cpus) < 0)
        log_at(LOG_WARN, "--thread-cpus names no CPU that this process may use");
    if (rendezvous_start(make_life)) {
        watch_own_death();
        set_phase(PHASE_RUNNING);
        serve();
        rendezvous_stop();
        while (load_acquire(&service.auditing))
            futex_wait(&service.auditing, 1, SERVICE_TICK);
        process_await_thread(exchange(&service.audit_tid, 0));
    } else {
        service.failed_at = clock_now();
    }
    set_phase(PHASE_STOPPED);
    return unused;
}

/* Growing a descriptor table that threads share stalls the caller for milliseconds, so a program
 * that had no threads gets its table now. Any larger, and select() could read beyond an fd_set. */
static void grow_descriptor_table(int fd)
{
    long copy = __libc_single_threaded ? sys(fcntl, fd, F_DUPFD_CLOEXEC, FD_SETSIZE / 2) : -1;

    if (copy >= 0)
        sys(close, copy);
}

bool service_start(const struct service_client *client, int fd)
{
    if (process.sandboxed || process.exiting || signal_in_handler() || !process_is_self())
        return false;

    uint64_t now = clock_now();
    lock_take(&service.lock);
    bool allowed =
        !service.quiescing && !(service.failed_at && now < service.failed_at + RETRY_AFTER);
    bool starting = allowed && service.phase == PHASE_STOPPED;
    service.needed_at = now;
    service.client = client;
    if (starting)
        service.phase = PHASE_STARTING;
    lock_release(&service.lock);

    if (starting) {
        int saved = errno;
        grow_descriptor_table(fd);
        process_await_thread(exchange(&service.tid, 0));
        if (!process_start_thread(run, NULL)) {
            service.failed_at = now;
            set_phase(PHASE_STOPPED);
        }
        errno = saved;
    }
    return allowed && await_phase_other_than(PHASE_STARTING) == PHASE_RUNNING;
}

void service_quiesce(bool for_good)
{
    if (process.sandboxed || !service.client || !process_is_self()) {
        process.sandboxed |= for_good && process_is_self();
        return;
    }

    lock_take(&service.lock);
    service.quiescing++;
    lock_release(&service.lock);
    await_phase_other_than(PHASE_STARTING);
    service.client->retreat(false);

    lock_take(&service.lock);
    if (service.phase == PHASE_RUNNING)
        service.phase = PHASE_STOPPING;
    lock_release(&service.lock);
    service_wake();
    await_phase_other_than(PHASE_STOPPING);
    process_await_thread(exchange(&service.tid, 0));

    if (for_good) {
        biased_disable();
        service.client->retreat(true);
        process.sandboxed = true;
    }
    fetch_sub(&service.quiescing, 1);
}

bool service_is_running(void)
{
    return load_acquire(&service.phase) == PHASE_RUNNING && !load_acquire(&service.quiescing);
}

void service_after_fork(void)
{
    const struct service_client *client = service.client;

    memset(&service, 0, sizeof service);
    service_frozen_count = 0;
    service.client = client;
    rendezvous_after_fork();
}
