#include <pthread.h>
#include <setjmp.h>
#include <shunt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "workload/workload.h"

#define SERVER_STAYS 10 /* milliseconds past its own measuring, since the client's began later */
#define PATIENCE 60     /* seconds for setting up, and for the reports */

/* What an end has done: so far, or between two such marks. */
struct mark {
    uint64_t time, cpu, received;
};

struct report {
    struct mark measured;
    uint64_t fast_bytes, kernel_bytes, resident_bytes;
};

enum phase phase;

static struct ends ends;
static struct worker *workers;
static struct mark marks[2];
static sigjmp_buf finished;

/* The pages are touched, so that none is first met while measuring, or shared as a zero page. */
void *zeroed(size_t size)
{
    void *memory;

    if (posix_memalign(&memory, 4096, size))
        errx(1, "out of memory");
    explicit_bzero(memory, size);
    return memory;
}

static struct mark mark_now(void)
{
    struct timespec cpu;
    struct mark mark = {clock_now(), 0, 0};

    for (size_t i = 0; i < axes.threads; i++)
        mark.received += load_relaxed(&workers[i].received);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
    mark.cpu = clock_from_timespec(cpu);
    return mark;
}

static void set_timer(uint64_t milliseconds)
{
    struct timeval time = {(time_t)(milliseconds / 1000), (long)(milliseconds % 1000 * 1000)};
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = time}, NULL);
}

static void on_timer(int signal)
{
    (void)signal;
    if (phase == PHASE_OVER)
        siglongjmp(finished, 1);
    marks[phase] = mark_now();
    store_relaxed(&phase, phase + 1);
    if (phase == PHASE_OVER && ends.is_client)
        siglongjmp(finished, 1);
    set_timer(phase == PHASE_MEASURING ? axes.time : min_u64(axes.time, SERVER_STAYS));
}

static void expect_progress(void)
{
    signal(SIGALRM, SIG_DFL);
    alarm(PATIENCE);
}

/* The client speaks first, so that the server is the first to know that both have come here. */
static void trade(const void *own, void *other, size_t size)
{
    if (ends.is_client)
        NEED(send(ends.control, own, size, 0));
    if (recv(ends.control, other, size, MSG_WAITALL) != (ssize_t)size)
        errx(1, "the other end has gone");
    if (!ends.is_client)
        NEED(send(ends.control, own, size, 0));
}

static struct link *share(struct link *all, size_t total, size_t thread, size_t *count)
{
    size_t first = total * thread / axes.threads;

    *count = total * (thread + 1) / axes.threads - first;
    return all + first;
}

static void prepare_workers(void)
{
    workers = zeroed(axes.threads * sizeof *workers);
    for (size_t i = 0; i < axes.threads; i++) {
        struct worker *worker = &workers[i];
        worker->ends = &ends;
        worker->links = share(ends.links, axes.connections, i, &worker->count);
        worker->idle = share(ends.links + axes.connections, axes.idle, i, &worker->idle_count);
        worker_prepare(worker);
    }
}

static void *run_thread(void *worker)
{
    worker_run(worker);
}

/* The first worker is this thread, which alone takes the timer's signal. */
static void measure(void)
{
    sigset_t timer;
    pthread_t thread;

    if (sigsetjmp(finished, true))
        return;
    sigemptyset(&timer);
    sigaddset(&timer, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &timer, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL);
    set_timer(axes.warm);
    for (size_t i = 1; i < axes.threads; i++)
        if (pthread_create(&thread, NULL, run_thread, &workers[i]))
            errx(1, "cannot start a thread");
    pthread_sigmask(SIG_UNBLOCK, &timer, NULL);
    worker_run(workers);
}

/* Private and shared memory, without files' pages. */
static uint64_t resident_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    uint64_t kibibytes = 0;

    while (status && fgets(line, sizeof line, status))
        if (!strncmp(line, "RssAnon:", 8) || !strncmp(line, "RssShmem:", 9))
            kibibytes += strtoull(strchr(line, ':') + 1, NULL, 10);
    if (status)
        fclose(status);
    return kibibytes * 1024;
}

static struct report make_report(void)
{
    struct report report = {{marks[1].time - marks[0].time, marks[1].cpu - marks[0].cpu,
                             marks[1].received - marks[0].received},
                            .resident_bytes = resident_bytes()};
    struct shunt_info info;

    for (size_t i = 0; shunt_present() && i < axes.connections; i++)
        if (axes.protocol <= PROTOCOL_UDP && shunt_info(ends.links[i].fd, &info) == 0) {
            report.fast_bytes += info.received.fast_bytes;
            report.kernel_bytes += info.received.kernel_bytes;
        }
    return report;
}

static double ratio(uint64_t a, uint64_t b)
{
    return b ? (double)a / (double)b : 0;
}

/* A latency is half a round trip, and a rate is what was received. */
static void print_result(const struct report *client, const struct report *server)
{
    static const char *const percentiles[] = {"1",  "10", "25",   "50",   "75",    "90",
                                              "95", "99", "99.5", "99.9", "99.95", "99.99"};
    const struct mark *counted = axes.test == TEST_STREAM ? &server->measured : &client->measured;
    double bytes = ratio(counted->received, counted->time) * SECOND;
    uint64_t fast = client->fast_bytes + server->fast_bytes;

    for (size_t i = 1; i < axes.threads; i++)
        for (size_t bucket = 0; bucket < BUCKETS; bucket++)
            workers->trips[bucket] += workers[i].trips[bucket];
    printf(
        "{\"messages_per_s\": %.1f, \"bytes_per_s\": %.0f, \"cores\": %.4f, \"fast_share\": %.4f, "
        "\"resident_bytes\": %lu, \"latency_ns\": {",
        bytes / (double)axes.size, bytes,
        ratio(client->measured.cpu, client->measured.time) +
            ratio(server->measured.cpu, server->measured.time),
        ratio(fast, fast + client->kernel_bytes + server->kernel_bytes), client->resident_bytes);
    for (size_t i = 0; i < COUNT_OF(percentiles); i++)
        printf("%s\"%s\": %.1f", i ? ", " : "", percentiles[i],
               trips_quantile(workers->trips, strtod(percentiles[i], NULL) / 100) / 2);
    puts("}}");
}

int main(int argc, char **argv)
{
    struct report own = {0}, other;

    axes_read(argc - 1, argv + 1);
    signal(SIGPIPE, SIG_IGN);
    expect_progress();
    ends = ends_open();
    prepare_workers();
    trade(&own, &other, 1);
    measure();

    expect_progress();
    own = make_report();
    if (!ends.is_client)
        close(ends.listener);
    trade(&own, &other, sizeof own);
    if (!ends.is_client)
        return 0;

    /* The server leaves first, so that the next run has the cores to itself. */
    recv(ends.control, &(char){0}, 1, 0);
    print_result(&own, &other);
    return 0;
}
