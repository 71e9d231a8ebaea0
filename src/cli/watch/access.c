#include "cli/watch/access.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/meeting.h"
#include "cli/command.h"
#include "cli/watch/kernel.h"
#include "control/keeper.h"

#define PATIENCE_MS 5000
#define DATA_MOST (1 << 20) /* of the library's writable mapping */

struct reader {
    struct stats_walk walk;
    struct process_reading *process;
    int memory;
};

static bool fetch(struct stats_walk *walk, const void *theirs, void *ours, size_t size)
{
    int memory = container_of(walk, struct reader, walk)->memory;
    return pread(memory, ours, size, (off_t)theirs) == (ssize_t)size;
}

static bool store(struct stats_walk *walk, void *theirs, const void *ours, size_t size)
{
    int memory = container_of(walk, struct reader, walk)->memory;
    return pwrite(memory, ours, size, (off_t)theirs) == (ssize_t)size;
}

static void take(struct stats_walk *walk, const struct stats_record *record)
{
    struct process_reading *process = container_of(walk, struct reader, walk)->process;

    if (record->tag == TAG_PROCESS) {
        process->stats = record->process;
    } else if (record->tag == TAG_PRIVATE_BYTES) {
        process->private_bytes = record->private_bytes;
    } else if (record->tag == TAG_SOCKET) {
        *append(process->sockets, process->socket_count) =
            (struct socket_reading){.stats = record->socket, .first_group = process->group_count};
    } else if (record->tag == TAG_GROUP && process->socket_count) {
        *append(process->groups, process->group_count) = record->group.ip;
        process->sockets[process->socket_count - 1].group_count++;
    } else if (record->tag == TAG_THREAD) {
        *append(process->threads, process->thread_count) = record->thread;
    }
}

static enum access find_data(pid_t pid, uintptr_t *start, uintptr_t *end)
{
    FILE *maps = proc_open(pid, "maps");
    enum access result = ACCESS_PLAIN;
    char *line = NULL;
    size_t room = 0;

    if (!maps)
        return errno == EACCES || errno == EPERM ? ACCESS_DENIED : ACCESS_PLAIN;
    while (result == ACCESS_PLAIN && getline(&line, &room, maps) > 0) {
        char *rest;
        *start = strtoull(line, &rest, 16);
        *end = strtoull(rest + 1, &rest, 16);
        if (!strncmp(rest, " rw-p", 5) && strstr(rest, "/libshunt.so"))
            result = ACCESS_DONE;
    }
    free(line);
    fclose(maps);
    return result;
}

static bool find_root(struct reader *reader, uintptr_t start, size_t size)
{
    char *data = must(malloc(size));
    size_t magic_size = sizeof reader->walk.root->magic;
    const char *found = fetch(&reader->walk, (void *)start, data, size)
                            ? memmem(data, size, STATS_MAGIC, magic_size)
                            : NULL;

    reader->walk.root = found ? (void *)(start + (uintptr_t)(found - data)) : NULL;
    free(data);
    return reader->walk.root != NULL;
}

/* The process knows its thread by the id in its own pid namespace, which is the last of NSpid. */
static void wake(pid_t pid, pid_t inner_tid)
{
    char *path = format("/proc/%d/task", pid);
    DIR *tasks = opendir(path);

    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        pid_t tid = atoi(task->d_name);
        if (tid > 0 && proc_status(tid, "NSpid:") == inner_tid)
            tgkill(pid, tid, RENDEZVOUS_SIGNAL);
    }
    if (tasks)
        closedir(tasks);
    free(path);
}

static enum access read_memory(struct reader *reader, enum stats_request request)
{
    pid_t pid = reader->process->pid;
    uintptr_t start, end;
    enum access result = find_data(pid, &start, &end);

    if (result != ACCESS_DONE)
        return result;
    char *path = format("/proc/%d/mem", pid);
    reader->memory = open(path, (request == STATS_READ ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    free(path);
    if (reader->memory < 0)
        return errno == EACCES || errno == EPERM ? ACCESS_SILENT : ACCESS_PLAIN;

    if (!find_root(reader, start, min_u64(end - start, DATA_MOST)))
        result = ACCESS_PLAIN;
    else if (!stats_walk(&reader->walk, request))
        result = ACCESS_GARBLED;
    else if (request == STATS_OFF && reader->process->stats.wake_tid > 0)
        wake(pid, reader->process->stats.wake_tid);
    close(reader->memory);
    return result;
}

/* Returns a memfd of records, or -1. Anyone may take a name, so the kernel says who has this one.
 */
static int ask(pid_t pid, enum stats_request request)
{
    char name[STATS_NAME_ROOM];
    struct keeper_message reply = {0};
    int link = meeting_connect(stats_listener_name(name, (int)proc_status(pid, "NSpid:")));

    if (link < 0)
        return -1;
    bool answered = meeting_credentials(link).pid == pid &&
                    keeper_send(link, &(struct keeper_message){.op = (uint8_t)request}) == 0 &&
                    poll(&(struct pollfd){link, POLLIN, 0}, 1, PATIENCE_MS) == 1 &&
                    keeper_receive(link, &reply) == 0;
    close(link);
    if (answered && reply.fd_count == 1 && fcntl(reply.fds[0], F_GET_SEALS) >= 0)
        return reply.fds[0];
    keeper_close_fds(&reply);
    return -1;
}

static bool read_answer(struct reader *reader, enum stats_request request)
{
    struct stats_record record;
    int records = ask(reader->process->pid, request);
    size_t count = 0;

    if (records < 0)
        return false;
    while (count < STATS_RECORDS_MOST && pread(records, &record, sizeof record,
                                               (off_t)(count++ * sizeof record)) == sizeof record)
        take(&reader->walk, &record);
    close(records);
    return count < STATS_RECORDS_MOST;
}

enum access access_process(struct process_reading *process, enum stats_request request)
{
    struct reader reader = {{NULL, fetch, store, take}, process, -1};
    enum access result = read_memory(&reader, request);

    bool closed = result == ACCESS_DENIED || result == ACCESS_SILENT;
    return closed && read_answer(&reader, request) ? ACCESS_DONE : result;
}
