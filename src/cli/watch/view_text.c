#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/table.h"
#include "cli/watch/views.h"
#include "cli/watch/words.h"
#include "shunt.h"

#define COUNT_CELLS "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64
#define COUNT_VALUES(count) (count).messages, (count).bytes, (count).eagains, (count).errors

static void add_traffic(struct table *table, const struct stats_direction *received,
                        const struct stats_direction *sent)
{
    table_add(table, "    received" COUNT_CELLS COUNT_CELLS, COUNT_VALUES(received->fast),
              COUNT_VALUES(received->kernel));
    table_add(table, "    sent" COUNT_CELLS COUNT_CELLS, COUNT_VALUES(sent->fast),
              COUNT_VALUES(sent->kernel));
}

static void add_socket(struct table *table, const struct process_reading *process,
                       const struct socket_reading *socket, enum view view)
{
    const struct stats_socket *its = &socket->stats;
    bool connected = its->peer.port != 0;

    table_add(table, "  fd %d: %s%s %s%s%s, on %s", its->fd, protocol_name(socket),
              socket->ipv6 ? "6" : "", address_words(&its->local).text, connected ? " to " : "",
              connected ? address_words(&its->peer).text : "",
              its->path == SHUNT_PATH_KERNEL ? "the kernel" : path_name(its->path));
    if (its->reason != REASON_NONE)
        table_add(table, "    because %s", reason_texts[its->reason].cause);
    if (its->reason == REASON_LISTENER)
        return;
    if (its->reason != REASON_NONE)
        table_add(table, "    to change that: %s", reason_texts[its->reason].remedy);
    for (size_t i = 0; i < socket->group_count; i++)
        table_add(table, "    member of %s",
                  ip_words(&process->groups[socket->first_group + i]).text);
    add_traffic(table, &its->received, &its->sent);
    if (its->tcp.rtt_ns)
        table_add(table,
                  "    on the wire: %" PRIu64 " bytes an ACK, %" PRIu64
                  " retransmissions, RTT %.1f us;"
                  " window %u bytes, the peer's %u",
                  stats_bytes_per_ack(&its->tcp), its->tcp.retransmissions,
                  (double)its->tcp.rtt_ns / 1000, its->tcp.congestion_window, its->tcp.peer_window);
    if (view >= VIEW_EXTRA || its->drops)
        table_add(table, "    drops %" PRIu64 "; queue %u bytes now, %u at most, limit %u",
                  its->drops, its->queue_now, its->queue_most, its->queue_limit);
    if (view >= VIEW_EXTRA)
        table_add(table, "    polls: %" PRIu64 " hits, %" PRIu64 " misses", its->poll_hits,
                  its->poll_misses);
    if (view >= VIEW_FULL)
        table_add(table,
                  "    %s; in the kernel %u bytes unread, %u unsent; %" PRIu64 " written back",
                  state_name(socket), socket->unread, socket->unsent, its->written_back);
}

static void print_threads(const struct process_reading *process)
{
    struct table table = {.alignment = "lrrrrr"};

    if (process->thread_count)
        table_add(&table, "  THREAD\tSPIN MS\tHITS\tMISSES\tSLEEPS\tWAKE-UPS");
    each_thread (thread, process)
        table_add(&table, "  %d\t%.1f" COUNT_CELLS, thread->tid,
                  (double)thread->spin_ns / MILLISECOND, thread->spin_hits, thread->spin_misses,
                  thread->sleeps, thread->wakeups);
    table_print(&table);
}

static void print_process(const struct process_reading *process, enum view view)
{
    struct table table = {.alignment = "lrrrrrrrr"};
    const struct stats_process *its = &process->stats;

    print_safely("%s (pid %d)%s", process->name, process->pid, its->off ? ", switched off" : "");
    if (view >= VIEW_FULL) {
        printf("\n  memory: %" PRIu64 " KiB private, %" PRIu64 " KiB shared; %" PRIu64
               " promotions, %" PRIu64 " retreats\n",
               process->private_bytes / 1024, its->shared_bytes / 1024, its->promotions,
               its->retreats);
        print_safely("  audit: %s%s%s", verdict_name(process), *its->verdict_cause ? ": " : "",
                     its->verdict_cause);
    }
    putchar('\n');
    table_add(&table, "\tFAST\t\t\t\tKERNEL");
    table_add(&table, "\tMESSAGES\tBYTES\tEAGAIN\tERRORS\tMESSAGES\tBYTES\tEAGAIN\tERRORS");
    each_socket (socket, process)
        add_socket(&table, process, socket, view);
    table_add(&table, "  all sockets, closed ones too");
    add_traffic(&table, &process->received, &process->sent);
    table_print(&table);
    if (view >= VIEW_FULL)
        print_threads(process);
}

static struct words owner_words(const struct process_reading *process)
{
    struct words words;

    snprintf(words.text, sizeof words, "%d/%.40s", process->pid, process->name);
    log_defuse(words.text, strlen(words.text));
    return words;
}

static void print_multicast(const struct survey *survey)
{
    struct table table = {.alignment = "lrrlrrrl"};

    table_add(&table, "GROUP\tPORT\tFD\tPATH\tFAST\tKERNEL\tDROPS\tPID/PROGRAM");
    each_process (process, survey)
        each_socket (socket, process)
            for (size_t i = 0; i < socket->group_count; i++) {
                const struct stats_socket *its = &socket->stats;
                table_add(&table, "%s\t%u\t%d\t%s\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t%s",
                          ip_words(&process->groups[socket->first_group + i]).text, its->local.port,
                          its->fd, path_name(its->path), its->received.fast.messages,
                          its->received.kernel.messages, its->drops, owner_words(process).text);
            }
    table_print(&table);
}

static void print_netstat(const struct survey *survey)
{
    struct table table = {.alignment = "llrrlllrll"};

    table_add(&table,
              "PROTO\tPATH\tRECV-Q\tSEND-Q\tLOCAL\tPEER\tSTATE\tINODE\tPID/PROGRAM\tREASON");
    each_process (process, survey)
        each_socket (socket, process) {
            const struct stats_socket *its = &socket->stats;
            table_add(&table, "%s%s\t%s\t%" PRIu64 "\t%u\t%s\t%s\t%s\t%" PRIu64 "\t%s\t%s",
                      protocol_name(socket), socket->ipv6 ? "6" : "", path_name(its->path),
                      (uint64_t)socket->unread + its->queue_now, socket->unsent,
                      address_words(&its->local).text, address_words(&its->peer).text,
                      state_name(socket), socket->inode, owner_words(process).text,
                      reason_texts[its->reason].name);
        }
    table_print(&table);
}

void view_text(const struct survey *survey, enum view view)
{
    if (survey->seconds > 0)
        printf("Changes in %.2f s\n", survey->seconds);
    if (!survey->count)
        puts("No process that this user may read is running under Shunt.");
    else if (view == VIEW_MULTICAST)
        print_multicast(survey);
    else if (view == VIEW_NETSTAT)
        print_netstat(survey);
    else
        each_process (process, survey) {
            if (process != survey->processes)
                putchar('\n');
            print_process(process, view);
        }
}
