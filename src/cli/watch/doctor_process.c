/* What is wasting a process's time. Each row of `symptoms` looks at its totals for one thing. */
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/doctor.h"
#include "cli/watch/words.h"
#include "shunt.h"

/* Fewer events than this are no evidence, and cost nothing worth naming. */
#define ENOUGH 100

static struct survey everyone;
static unsigned finding_count;

static __attribute__((format(printf, 2, 3))) void report(const char *fix, const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    char *text = format_safely(pattern, list);
    va_end(list);
    printf("  - ");
    print_wrapped(text, 4);
    printf("    fix: ");
    print_wrapped(fix, 9);
    free(text);
    finding_count++;
}

static void busy_on_kernel(const struct process_reading *process)
{
    const struct socket_reading *example[REASON_COUNT] = {0};
    size_t counts[REASON_COUNT] = {0};

    each_socket (socket, process) {
        const struct stats_socket *its = &socket->stats;
        if (its->sent.kernel.messages + its->received.kernel.messages >= ENOUGH &&
            !counts[its->reason]++)
            example[its->reason] = socket;
    }
    for (int reason = REASON_COLD + 1; reason < REASON_COUNT; reason++)
        if (example[reason])
            report(reason_texts[reason].remedy,
                   "%zu busy socket%s, such as fd %d to %s, %s on the kernel: %s.", counts[reason],
                   counts[reason] == 1 ? "" : "s", example[reason]->stats.fd,
                   address_words(&example[reason]->stats.peer).text,
                   counts[reason] == 1 ? "is" : "are", reason_texts[reason].cause);
}

static void sleeping_reader(const struct process_reading *process)
{
    uint64_t fast = 0, slow = 0;

    each_socket (socket, process)
        if (socket->stats.path == SHUNT_PATH_LOCAL) {
            fast += socket->stats.received.fast.messages;
            slow += socket->stats.received.kernel.messages;
        }
    if (slow >= 10 * ENOUGH && slow > fast)
        report("a --spin longer than the gaps between messages, on a core of its own",
               "Its promoted sockets received %.0f%% of their messages through the kernel, which "
               "carries whatever finds the reader asleep.",
               100.0 * (double)slow / (double)(slow + fast));
}

static void idle_spinning(const struct process_reading *process)
{
    each_thread (thread, process)
        if (thread->spin_misses >= ENOUGH / 10 && thread->spin_hits < thread->spin_misses / 10 + 1)
            report("--profile efficient saves that CPU; a --spin longer than the gaps between "
                   "messages makes it pay",
                   "Thread %d spins in vain: %" PRIu64 " of %" PRIu64
                   " spins found nothing, in %.1f ms.",
                   thread->tid, thread->spin_misses, thread->spin_misses + thread->spin_hits,
                   (double)thread->spin_ns / MILLISECOND);
}

/* The one CPU that all of a process's waiting threads are bound to, or -1. */
static int only_cpu(const struct process_reading *process)
{
    cpu_set_t all, one;

    CPU_ZERO(&all);
    each_thread (thread, process)
        if (thread->sleeps + thread->spin_hits &&
            sched_getaffinity(thread->tid, sizeof one, &one) == 0)
            CPU_OR(&all, &all, &one);
    if (CPU_COUNT(&all) == 0 && sched_getaffinity(process->pid, sizeof all, &all) != 0)
        return -1;
    for (int cpu = 0; CPU_COUNT(&all) == 1; cpu++)
        if (CPU_ISSET(cpu, &all))
            return cpu;
    return -1;
}

static int by_ends(const void *a, const void *b)
{
    return memcmp(a, b, 2 * sizeof(struct address));
}

/* A datagram socket that is not connected has no peer to show, so only streams and connected
 * datagram sockets are matched. */
static bool share_a_lane(const struct process_reading *process, const struct process_reading *other)
{
    struct ends {
        struct address local, peer;
    } *ours = NULL;
    size_t count = 0;
    bool found = false;

    each_socket (socket, process)
        if (socket->stats.path == SHUNT_PATH_LOCAL && socket->stats.peer.port)
            *append(ours, count) = (struct ends){socket->stats.local, socket->stats.peer};
    sort(ours, count, by_ends);
    each_socket (socket, other) {
        struct ends reversed = {socket->stats.peer, socket->stats.local};
        found |= search(&reversed, ours, count, by_ends) != NULL;
    }
    free(ours);
    return found;
}

static void one_core(const struct process_reading *process)
{
    int cpu = only_cpu(process);

    each_process (other, &everyone)
        if (cpu >= 0 && other->pid != process->pid && other->network == process->network &&
            only_cpu(other) == cpu && share_a_lane(process, other))
            report("give each end a core of its own, with taskset or a wider cpuset",
                   "It and its peer %s (pid %d) are both bound to CPU %d, so each message waits "
                   "for a context switch.",
                   other->name, other->pid, cpu);
}

static void drops(const struct process_reading *process)
{
    each_socket (socket, process)
        if (socket->stats.drops)
            report("read sooner, or raise SO_RCVBUF and net.core.rmem_max",
                   "fd %d on %s has dropped %" PRIu64 " datagrams at a full buffer.",
                   socket->stats.fd, address_words(&socket->stats.local).text, socket->stats.drops);
}

static void guarded(const struct process_reading *process)
{
    if (process->stats.verdict >= VERDICT_UNKNOWN && process->stats.promotions)
        report("--profile latency drops the guard, if the program does all its socket I/O through "
               "libc",
               "Each send pays for the guard, because the audit's verdict is \"%s\": %s.",
               verdict_name(process), process->stats.verdict_cause);
}

static void (*const symptoms[])(const struct process_reading *process) = {
    busy_on_kernel, sleeping_reader, idle_spinning, one_core, drops, guarded,
};

void doctor_process(const char *choice)
{
    struct survey chosen = survey_begin(choice, STATS_READ);

    everyone = survey_take(NULL, STATS_READ);
    each_process (process, &chosen) {
        print_safely("%s (pid %d)", process->name, process->pid);
        putchar('\n');
        finding_count = 0;
        for (size_t i = 0; i < COUNT_OF(symptoms); i++)
            symptoms[i](process);
        if (!finding_count)
            puts("  Nothing is wasting its time.");
    }
    survey_free(&everyone);
    survey_free(&chosen);
}
