#include "proc/thread.h"

#include "proc/debt.h"
#include "proc/lock.h"
#include "proc/process.h"
#include "proc/service.h"

struct thread thread_nobody;
thread_local struct thread_self self = {.record = &thread_nobody};

static struct pool threads = POOL_OF(struct thread);
static pthread_key_t exit_key;
static pthread_once_t exit_key_once = PTHREAD_ONCE_INIT;

/* The program's threads that have a record, and the main one until it leaves. */
static uint32_t living = 1;

/* A process ends with its last thread, so ours must not be the last. */
static void count_out(void)
{
    if (fetch_sub(&living, 1) == 1)
        service_quiesce(false);
}

static void at_thread_exit(void *value)
{
    struct thread *record = value;

    if (record != self.record)
        return;
    debt_settle_all(true);
    self.record = &thread_nobody;
    if (record->buffer)
        pages_put(record->buffer, THREAD_BUFFER_SIZE);
    record->stats.tid = 0;
    record->spinning_on = NULL;
    heap_put(&threads, record);
    count_out();
}

static void make_exit_key(void)
{
    pthread_key_create(&exit_key, at_thread_exit);
    stats.threads = &threads;
}

struct thread *thread_enrol(void)
{
    if (process.sandboxed || self.is_library)
        return &thread_nobody;

    struct thread *record = heap_get(&threads);
    if (!record)
        return &thread_nobody;
    record->stats.generation = stats.generation;
    record->stats.tid = (int32_t)sys(gettid);
    fetch_add(&living, 1);
    self.record = record;
    pthread_once(&exit_key_once, make_exit_key);
    pthread_setspecific(exit_key, record);
    return record;
}

char *thread_buffer(void)
{
    struct thread *record = thread_record();

    if (record == &thread_nobody || signal_in_handler())
        return NULL;
    if (!record->buffer)
        record->buffer = pages_get(THREAD_BUFFER_SIZE);
    return record->buffer;
}

bool thread_spins_on(const void *object)
{
    pool_each (struct thread, other, &threads)
        if (other != self.record && load_acquire(&other->spinning_on) == object &&
            other->stats.generation == stats.generation && other->stats.tid)
            return true;
    return false;
}

void thread_main_left(void)
{
    count_out();
}

/* The parent's records are never reused, so no lock that they were biased to is biased to ours. */
void thread_after_fork(void)
{
    self.record = &thread_nobody;
    self.debts = (struct debts){0};
    threads.free = NULL;
    living = 1;
}
