#include "cli/watch/survey.h"

#include <jansson.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/reason.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/watch/access.h"
#include "cli/watch/kernel.h"
#include "shunt.h"

static int by_leading_id(const void *a, const void *b)
{
    return compare_numbers(*(const uint32_t *)a, *(const uint32_t *)b);
}

static int by_descriptor(const void *a, const void *b)
{
    return by_leading_id(&((const struct socket_reading *)a)->stats.fd,
                         &((const struct socket_reading *)b)->stats.fd);
}

static void make_text(char *text, size_t room)
{
    text[room - 1] = '\0';
    json_t *if_utf8 = json_string(text);
    for (; !if_utf8 && *text; text++)
        if (*text & 0x80)
            *text = '?';
    json_decref(if_utf8);
}

static int by_ip(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct in6_addr));
}

/* Returns how many are left. */
static size_t drop_repeats(struct in6_addr *groups, size_t count)
{
    size_t kept = 0;

    sort(groups, count, by_ip);
    for (size_t i = 0; i < count; i++)
        if (!kept || by_ip(&groups[kept - 1], &groups[i]) != 0)
            groups[kept++] = groups[i];
    return kept;
}

static void check_records(struct process_reading *process)
{
    make_text(process->name, sizeof process->name);
    make_text(process->stats.verdict_cause, sizeof process->stats.verdict_cause);
    if (process->stats.verdict > VERDICT_HAS_CALLS)
        process->stats.verdict = VERDICT_UNKNOWN;
    each_socket (socket, process) {
        struct stats_socket *its = &socket->stats;
        if (socket->group_count)
            socket->group_count =
                drop_repeats(&process->groups[socket->first_group], socket->group_count);
        if (its->generation != process->stats.generation)
            *its = (struct stats_socket){.fd = its->fd, .kind = its->kind};
        if (its->path > SHUNT_PATH_RDMA)
            its->path = SHUNT_PATH_KERNEL;
        if (its->path != SHUNT_PATH_KERNEL)
            its->reason = REASON_NONE;
        else if (its->reason == REASON_NONE || its->reason >= REASON_COUNT)
            its->reason = REASON_COLD;
    }
    sort(process->sockets, process->socket_count, by_descriptor);
    sort(process->threads, process->thread_count, by_leading_id);
}

static void add_up(struct process_reading *process)
{
    process->sent = process->stats.closed_sent;
    process->received = process->stats.closed_received;
    process->drops = process->stats.closed_drops;
    each_socket (socket, process) {
        stats_add(&process->sent, &socket->stats.sent);
        stats_add(&process->received, &socket->stats.received);
        process->drops += socket->stats.drops;
        if (socket->state == TCP_LISTEN)
            socket->stats.reason = REASON_LISTENER;
        else if (process->stats.off && socket->stats.reason == REASON_COLD)
            socket->stats.reason = REASON_OFF;
    }
}

/* Marks the processes that the choice names, then those that descend from them. */
static bool *choose(const char *choice, const struct proc_entry *entries, size_t count)
{
    bool *chosen = must(calloc(count + 1, sizeof *chosen));
    uint64_t pid = 0;
    bool by_pid = choice && text_number(text_of(choice), INT32_MAX, &pid);

    for (size_t i = 0; i < count; i++)
        chosen[i] =
            !choice || (by_pid ? entries[i].pid == (pid_t)pid : proc_is_named(&entries[i], choice));
    for (bool grew = choice; grew;) {
        grew = false;
        for (size_t i = 0; i < count; i++) {
            const struct proc_entry *parent =
                search(&entries[i].parent, entries, count, by_leading_id);
            if (parent && chosen[parent - entries] && !chosen[i])
                chosen[i] = grew = true;
        }
    }
    return chosen;
}

static void free_process(struct process_reading *process)
{
    free(process->sockets);
    free(process->threads);
    free(process->groups);
}

struct survey survey_take(const char *choice, enum stats_request request)
{
    static const char *const troubles[] = {
        [ACCESS_DONE] = "is not running",
        [ACCESS_PLAIN] = "is not running under Shunt: start it with shunt run",
        [ACCESS_DENIED] =
            "may not be read by this user: try root, or its owner while it has a hot socket",
        [ACCESS_SILENT] = "has no hot socket, and until it has one only root may read it here",
        [ACCESS_GARBLED] = "has another version of Shunt, or its statistics are damaged",
    };
    struct survey survey = {.time = clock_now()};
    struct proc_entry *entries;
    size_t count = proc_list(&entries);
    bool *chosen = choose(choice, entries, count);
    enum access worst = ACCESS_DONE;

    for (size_t i = 0; i < count; i++) {
        struct process_reading process = {.pid = entries[i].pid, .started = entries[i].started};
        if (!chosen[i] || process.pid == getpid())
            continue;
        enum access access = access_process(&process, request);
        worst = access > worst ? access : worst;
        if (access != ACCESS_DONE) {
            free_process(&process);
            continue;
        }
        memcpy(process.name, entries[i].name, sizeof process.name);
        check_records(&process);
        *append(survey.processes, survey.count) = process;
    }
    free(chosen);
    free(entries);
    survey.trouble = troubles[worst];
    survey.partial = worst > (choice ? ACCESS_PLAIN : ACCESS_DENIED);
    kernel_describe(&survey);
    each_process (process, &survey)
        add_up(process);
    return survey;
}

struct survey survey_begin(const char *choice, enum stats_request request)
{
    struct survey survey = survey_take(choice, request);

    if (choice && !survey.count)
        fail(EXIT_FAILURE, "%s %s", choice, survey.trouble);
    if (survey.partial)
        complain("a process is left out, which %s", survey.trouble);
    return survey;
}

const char *survey_choice(int count, char **operands)
{
    if (count > 1)
        fail(EXIT_USAGE, "name one process, not both %s and %s", operands[0], operands[1]);
    /* An empty name would choose the processes that have no command line. */
    if (count && !*operands[0])
        fail(EXIT_USAGE, "the process's name is empty");
    return count ? operands[0] : NULL;
}

/* A counter that has shrunk was zeroed in between. */
static void subtract(void *record, const void *earlier, struct counter_span span)
{
    uint64_t *now = (uint64_t *)((char *)record + span.from);
    const uint64_t *then = (const uint64_t *)((const char *)earlier + span.from);

    for (size_t i = 0; i < span.count; i++)
        now[i] -= now[i] < then[i] ? 0 : then[i];
}

static void subtract_socket(struct socket_reading *socket, const struct process_reading *before,
                            double seconds)
{
    const struct socket_reading *old =
        search(socket, before->sockets, before->socket_count, by_descriptor);

    if (old && old->inode == socket->inode) {
        subtract(&socket->stats, &old->stats, stats_counters(TAG_SOCKET));
        memcpy(socket->history, old->history + 1, sizeof old->history - sizeof(float));
    }
    uint64_t messages =
        stats_total(&socket->stats.sent).messages + stats_total(&socket->stats.received).messages;
    socket->history[HISTORY_LENGTH - 1] = (float)((double)messages / seconds);
}

static struct process_reading changes_of(struct process_reading *now,
                                         const struct process_reading *before, double seconds)
{
    struct process_reading changes = *now;

    changes.sockets = NULL, changes.threads = NULL, changes.groups = NULL;
    changes.socket_count = changes.thread_count = changes.group_count = 0;
    subtract(&changes.stats, &before->stats, stats_counters(TAG_PROCESS));
    subtract(&changes.sent, &before->sent, (struct counter_span){0, sizeof changes.sent / 8});
    subtract(&changes.received, &before->received,
             (struct counter_span){0, sizeof changes.sent / 8});
    subtract(&changes.drops, &before->drops, (struct counter_span){0, 1});
    each_socket (socket, now) {
        struct socket_reading *copy = append(changes.sockets, changes.socket_count);
        *copy = *socket;
        subtract_socket(copy, before, seconds);
        memcpy(socket->history, copy->history, sizeof copy->history);
    }
    each_thread (thread, now) {
        struct stats_thread *copy = append(changes.threads, changes.thread_count);
        const void *old = search(thread, before->threads, before->thread_count, by_leading_id);
        *copy = *thread;
        if (old)
            subtract(copy, old, stats_counters(TAG_THREAD));
    }
    for (size_t i = 0; i < now->group_count; i++)
        *append(changes.groups, changes.group_count) = now->groups[i];
    return changes;
}

struct survey survey_changes(const struct survey *before, struct survey *now)
{
    static const struct process_reading unborn;
    struct survey changes = {.time = now->time,
                             .seconds = (double)(now->time - before->time) / SECOND};

    each_process (process, now) {
        const struct process_reading *old =
            search(process, before->processes, before->count, by_leading_id);
        *append(changes.processes, changes.count) = changes_of(
            process, old && old->started == process->started ? old : &unborn, changes.seconds);
    }
    return changes;
}

void survey_free(struct survey *survey)
{
    each_process (process, survey)
        free_process(process);
    free(survey->processes);
    *survey = (struct survey){0};
}
