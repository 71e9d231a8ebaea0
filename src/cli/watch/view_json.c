#include <jansson.h>
#include <stdio.h>

#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/watch/views.h"
#include "cli/watch/words.h"

/* JSON's integers are signed here. Only a damaged counter is that large. */
static json_int_t number(uint64_t value)
{
    return (json_int_t)min_u64(value, INT64_MAX);
}

static json_t *count_json(const struct stats_count *count)
{
    return json_pack("{sI sI sI sI}", "bytes", number(count->bytes), "messages",
                     number(count->messages), "eagains", number(count->eagains), "errors",
                     number(count->errors));
}

static json_t *direction_json(const struct stats_direction *direction)
{
    return json_pack("{so so}", "fast", count_json(&direction->fast), "kernel",
                     count_json(&direction->kernel));
}

static json_t *tcp_json(const struct stats_tcp *tcp)
{
    if (!tcp->rtt_ns)
        return NULL;
    return json_pack("{sI sI sI sI sI}", "bytes_per_ack", number(stats_bytes_per_ack(tcp)),
                     "retransmissions", number(tcp->retransmissions), "rtt_ns", number(tcp->rtt_ns),
                     "congestion_window", number(tcp->congestion_window), "peer_window",
                     number(tcp->peer_window));
}

static json_t *socket_json(const struct process_reading *process,
                           const struct socket_reading *socket)
{
    const struct stats_socket *its = &socket->stats;
    const struct reason_text *reason =
        its->reason ? &reason_texts[its->reason] : &(struct reason_text){0};
    json_t *groups = json_array();

    for (size_t i = 0; i < socket->group_count; i++)
        json_array_append_new(
            groups, json_string(ip_words(&process->groups[socket->first_group + i]).text));

    /* clang-format off */
    return json_pack("{si sI ss ss ss ss? so ss ss? ss? ss? so so sI sI s{sI sI sI sI sI} s{sI sI} so?}",
        "fd", its->fd,
        "inode", number(socket->inode),
        "protocol", protocol_name(socket),
        "state", state_name(socket),
        "local", address_words(&its->local).text,
        "peer", its->peer.port ? address_words(&its->peer).text : NULL,
        "groups", groups,
        "path", path_name(its->path),
        "reason", reason->name, "cause", reason->cause, "remedy", reason->remedy,
        "sent", direction_json(&its->sent),
        "received", direction_json(&its->received),
        "drops", number(its->drops),
        "written_back", number(its->written_back),
        "queue", "now", number(its->queue_now), "most", number(its->queue_most),
            "limit", number(its->queue_limit),
            "kernel_unread", number(socket->unread), "kernel_unsent", number(socket->unsent),
        "polls", "hits", number(its->poll_hits), "misses", number(its->poll_misses),
        "tcp", tcp_json(&its->tcp));
    /* clang-format on */
}

static json_t *process_json(const struct process_reading *process)
{
    const struct stats_process *its = &process->stats;
    json_t *threads = json_array();

    each_thread (thread, process)
        json_array_append_new(
            threads, json_pack("{si sI sI sI sI sI}", "tid", thread->tid, "spin_ns",
                               number(thread->spin_ns), "spin_hits", number(thread->spin_hits),
                               "spin_misses", number(thread->spin_misses), "sleeps",
                               number(thread->sleeps), "wakeups", number(thread->wakeups)));

    /* clang-format off */
    return json_pack("{si ss sb s{ss ss} s{sI sI} sI sI so so sI so}",
        "pid", process->pid,
        "name", process->name,
        "off", its->off != 0,
        "audit", "verdict", verdict_name(process), "cause", its->verdict_cause,
        "memory", "private", number(process->private_bytes), "shared", number(its->shared_bytes),
        "promotions", number(its->promotions),
        "retreats", number(its->retreats),
        "sent", direction_json(&process->sent),
        "received", direction_json(&process->received),
        "drops", number(process->drops),
        "threads", threads);
    /* clang-format on */
}

static void print_members(bool first, json_t *object)
{
    fputs(first ? "{" : ", {", stdout);
    json_dumpf(must(object), stdout, JSON_EMBED);
    json_decref(object);
}

/* A socket at a time, since a tree of them all would take kilobytes for each. */
void view_json(const struct survey *survey)
{
    putchar('{');
    if (survey->seconds > 0)
        printf("\"seconds\": %.6f, ", survey->seconds);
    fputs("\"processes\": [", stdout);
    each_process (process, survey) {
        print_members(process == survey->processes, process_json(process));
        fputs(", \"sockets\": [", stdout);
        each_socket (socket, process) {
            print_members(socket == process->sockets, socket_json(process, socket));
            putchar('}');
        }
        fputs("]}", stdout);
    }
    puts("]}");
}
