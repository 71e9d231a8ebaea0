/* `shunt metrics`: the Prometheus text format. Sockets come and go too fast to be series of their
 * own, so they are summed by process. */
#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/watch/words.h"
#include "shunt.h"

struct metric {
    const char *name; /* a counter's ends in _total */
    const char *help;
    void (*print)(const struct metric *metric, const struct process_reading *process);
    size_t offset;
};

/* Leaves the braces open for more labels. */
static void begin(const struct metric *metric, const struct process_reading *process)
{
    printf("shunt_%s{pid=\"%d\",program=\"", metric->name, process->pid);
    for (const char *c = process->name; *c; c++)
        printf(strchr("\\\"\n", *c) ? "\\%c" : "%c", *c == '\n' ? 'n' : *c);
    putchar('"');
}

static uint64_t field(const struct metric *metric, const void *record)
{
    return *(const uint64_t *)((const char *)record + metric->offset);
}

static void of_process(const struct metric *metric, const struct process_reading *process)
{
    begin(metric, process);
    printf("} %" PRIu64 "\n", field(metric, process));
}

static void of_switch(const struct metric *metric, const struct process_reading *process)
{
    begin(metric, process);
    printf("} %d\n", process->stats.off != 0);
}

static void of_audit(const struct metric *metric, const struct process_reading *process)
{
    begin(metric, process);
    printf(",verdict=\"%s\"} 1\n", verdict_name(process));
}

static void of_traffic(const struct metric *metric, const struct process_reading *process)
{
    const struct stats_count *counts[] = {&process->sent.fast, &process->sent.kernel,
                                          &process->received.fast, &process->received.kernel};

    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        begin(metric, process);
        printf(",direction=\"%s\",path=\"%s\"} %" PRIu64 "\n", i < 2 ? "sent" : "received",
               i % 2 ? "kernel" : "fast", field(metric, counts[i]));
    }
}

static void of_sockets(const struct metric *metric, const struct process_reading *process)
{
    size_t counts[SHUNT_PATH_RDMA + 1][REASON_COUNT] = {0};

    each_socket (socket, process)
        counts[socket->stats.path][socket->stats.reason]++;
    for (unsigned path = 0; path < COUNT_OF(counts); path++)
        for (unsigned reason = 0; reason < REASON_COUNT; reason++)
            if (counts[path][reason]) {
                begin(metric, process);
                printf(",path=\"%s\",reason=\"%s\"} %zu\n", path_name(path),
                       reason_texts[reason].name, counts[path][reason]);
            }
}

static void of_queues(const struct metric *metric, const struct process_reading *process)
{
    uint64_t bytes = 0;

    each_socket (socket, process)
        bytes += socket->stats.queue_now;
    begin(metric, process);
    printf("} %" PRIu64 "\n", bytes);
}

static void of_threads(const struct metric *metric, const struct process_reading *process)
{
    each_thread (thread, process) {
        uint64_t value = field(metric, thread);
        begin(metric, process);
        printf(",thread=\"%d\"} ", thread->tid);
        if (strstr(metric->name, "seconds"))
            printf("%" PRIu64 ".%09" PRIu64 "\n", value / SECOND, value % SECOND);
        else
            printf("%" PRIu64 "\n", value);
    }
}

#define TRAFFIC(member) of_traffic, offsetof(struct stats_count, member)
#define PROCESS(member) of_process, offsetof(struct process_reading, member)
#define THREAD(member) of_threads, offsetof(struct stats_thread, member)

static const struct metric metrics[] = {
    {"bytes_total", "Bytes that the program sent or received.", TRAFFIC(bytes)},
    {"messages_total", "Calls or datagrams that carried those bytes.", TRAFFIC(messages)},
    {"eagains_total", "Calls that gave EAGAIN.", TRAFFIC(eagains)},
    {"errors_total", "Calls that gave another error.", TRAFFIC(errors)},
    {"drops_total", "Datagrams dropped at a full receive buffer.", PROCESS(drops)},
    {"promotions_total", "Moves of a socket to a fast path.", PROCESS(stats.promotions)},
    {"retreats_total", "Moves of a socket back to the kernel.", PROCESS(stats.retreats)},
    {"sockets", "Open sockets, by path and by the reason for the kernel.", of_sockets, 0},
    {"queued_bytes", "Unread bytes on fast paths.", of_queues, 0},
    {"private_memory_bytes", "Private memory that the library has mapped.", PROCESS(private_bytes)},
    {"shared_memory_bytes", "Memory mapped together with peers.", PROCESS(stats.shared_bytes)},
    {"off", "Whether shunt off is in force.", of_switch, 0},
    {"audit_info", "The audit's verdict on the program.", of_audit, 0},
    {"spin_seconds_total", "Time spent spinning.", THREAD(spin_ns)},
    {"spin_hits_total", "Spins that found data.", THREAD(spin_hits)},
    {"spin_misses_total", "Spins that found none.", THREAD(spin_misses)},
    {"sleeps_total", "Waits that slept in the kernel.", THREAD(sleeps)},
    {"wakeups_total", "Sleeps that ended with something ready.", THREAD(wakeups)},
};

static int metrics_main(int count, char **operands)
{
    struct survey survey = survey_begin(survey_choice(count, operands), STATS_READ);

    printf("# HELP shunt_processes Processes under Shunt that could be read.\n"
           "# TYPE shunt_processes gauge\nshunt_processes %zu\n",
           survey.count);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        printf("# HELP shunt_%s %s\n# TYPE shunt_%s %s\n", metric->name, metric->help, metric->name,
               strstr(metric->name, "_total") ? "counter" : "gauge");
        each_process (process, &survey)
            metric->print(metric, process);
    }
    survey_free(&survey);
    return EXIT_SUCCESS;
}

const struct command metrics_command = {
    .name = "metrics",
    .operands = "[PID|NAME]",
    .summary = "Print the counters for Prometheus",
    .run = metrics_main,
};
